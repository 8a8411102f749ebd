// Lists the fields of the records in a checkpoint. If there is no such file, it first saves one.
// usage: records FILE

#include <devferry/devferry.hpp>
#include <exception>
#include <filesystem>
#include <iostream>

namespace dv = devferry;

namespace {

void save_pixels(const std::filesystem::path& path) {
  const dv::DType rgb = dv::DType::subarray(dv::DType("uint8"), {3});
  const dv::DType pixel = dv::DType::record({{"id", dv::DType("int16"), 0}, {"rgb", rgb, 2}}, 5);
  dv::save(path, dv::Array::zeros({4}, pixel));
}

void list_fields(const std::filesystem::path& path) {
  const dv::DType dtype = dv::load(path).get<dv::Array>().dtype();
  for (const dv::DType::Field& field : dtype.fields()) {
    std::cout << field.name << ": " << field.dtype.name() << " at " << field.offset << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::filesystem::path path = argc > 1 ? argv[1] : "pixels.safetensors";
    if (!exists(path)) save_pixels(path);
    list_fields(path);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
