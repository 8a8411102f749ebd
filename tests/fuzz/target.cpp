// libFuzzer's entry point, for the function of parsers.hpp that `DEVFERRY_PARSER` names.

#include "parsers.hpp"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  devferry::testing::DEVFERRY_PARSER({data, size});
  return 0;
}
