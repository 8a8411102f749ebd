// Starts itself as a worker, which writes to an array of the first process.
// usage: worker

#include <array>
#include <cstdint>
#include <cstdio>
#include <devferry/devferry.hpp>
#include <exception>
#include <iostream>
#include <iterator>
#include <memory>
#include <string>

namespace dv = devferry;

namespace {

void work() {
  const std::string token(std::istreambuf_iterator<char>(std::cin), {});
  const std::array<std::int32_t, 4> values = {1, 2, 3, 4};
  const dv::Array array = dv::Shared::deserialize(token).open().front();
  dv::copy(array, dv::Array::wrap(std::span(values)));
}

bool start_worker() {
  const auto pool =
      std::make_shared<dv::Pool>(dv::Device("cpu"), dv::PoolOptions{.shareable = true});
  const dv::Array array = dv::Array::zeros({4}, dv::DType("int32"), {.allocator = pool});
  const std::string token = dv::share({&array, 1}).serialize();

  // NOLINTNEXTLINE(cert-env33-c,bugprone-command-processor): the command is fixed.
  std::FILE* worker = popen("/proc/$PPID/exe --worker", "w");
  if (worker == nullptr) return false;
  const bool is_sent = std::fwrite(token.data(), token.size(), 1, worker) == 1;
  if (pclose(worker) != 0 || !is_sent) return false;

  std::array<std::int32_t, 4> seen = {};
  dv::copy(dv::Array::wrap(std::span(seen)), array);
  std::cout << "the worker wrote";
  for (const std::int32_t value : seen) std::cout << ' ' << value;
  std::cout << '\n';
  return true;
}

}  // namespace

int main(int argc, char** /*argv*/) {
  try {
    if (argc == 1) return start_worker() ? 0 : 1;
    work();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
