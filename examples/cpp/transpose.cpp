// Uploads a matrix, then downloads its last two columns transposed.
// usage: transpose [DEVICE]

#include <devferry/devferry.hpp>
#include <exception>
#include <iostream>
#include <span>
#include <vector>

namespace dv = devferry;

int main(int argc, char** argv) {
  try {
    const dv::Device device(argc > 1 ? argv[1] : "cpu");
    const dv::Queue queue(device);
    const std::vector<float> input{1, 2, 3, 4, 5, 6};
    std::vector<float> output(4);

    const dv::Array host = dv::Array::wrap(std::span(input)).reshape({2, 3});
    const dv::Array matrix = dv::to_device(host, {.queue = queue});
    const dv::Array columns = matrix.index({dv::Slice{}, dv::Slice{.start = 1}});
    dv::copy(dv::Array::wrap(std::span(output)).reshape({2, 2}), columns.transpose(), queue);
    queue.synchronize();

    std::cout << device.spec() << ':';
    for (const float value : output) std::cout << ' ' << value;
    std::cout << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
