// Takes one step from a checkpoint, or from the start if there is none, and saves the new state.
// Python can read the file, and write one for this program.
// usage: resume FILE

#include <devferry/devferry.hpp>
#include <exception>
#include <filesystem>
#include <iostream>

namespace dv = devferry;

namespace {

dv::Tree first_state() {
  const dv::Kernel update("DV_KERNEL void add(DV_ARRAY(float, 1, a)) { DV_AT1(a, DV_GRID(0))++; }",
                          "add", "void(float32[:])");
  const dv::Array weights = dv::Array::zeros({4}, dv::DType::of<float>());
  return dv::Tree::Dict{{"weights", weights}, {"update", update}, {"step", 0}, {"notes", nullptr}};
}

void take_step(const std::filesystem::path& path) {
  const dv::Tree state = exists(path) ? dv::load(path, {.trust_code = true}) : first_state();
  const dv::Array weights = state.at("weights").get<dv::Array>();
  const dv::Kernel update = state.at("update").get<dv::Tree::Code>().kernel();
  const std::int64_t step = state.at("step").get<std::int64_t>() + 1;

  update.launch({.grid = weights.shape()}, {weights});
  const dv::Tree next = dv::Tree::Dict{
      {"weights", weights}, {"update", update}, {"step", step}, {"notes", state.at("notes")}};
  dv::save(path, next, {.metadata = {{"writer", "resume"}}});
  std::cout << "step " << step << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    take_step(argc > 1 ? argv[1] : "state.safetensors");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
