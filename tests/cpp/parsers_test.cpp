// Replays the fuzzers' seeds, which are valid, and the inputs that once broke a parser.

#include "../fuzz/parsers.hpp"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <iterator>

namespace devferry::testing {
namespace {

void replay(const char* folder, bool (*parse)(std::string_view)) {
  int seeds = 0;
  const auto inputs = std::filesystem::path(DEVFERRY_FUZZ_INPUTS) / folder;
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(inputs)) {
    SCOPED_TRACE(path.filename());
    std::ifstream file(path, std::ios::binary);
    const std::string input(std::istreambuf_iterator<char>(file), {});
    const bool is_seed = path.filename().native().starts_with("seed");
    EXPECT_EQ(parse(input), is_seed);
    seeds += is_seed ? 1 : 0;
  }
  EXPECT_GT(seeds, 0);
}

TEST(Parsers, Checkpoint) { replay("checkpoint", parse_checkpoint); }
TEST(Parsers, Kernel) { replay("kernel", parse_kernel); }
TEST(Parsers, Signature) { replay("signature", parse_signature); }

}  // namespace
}  // namespace devferry::testing
