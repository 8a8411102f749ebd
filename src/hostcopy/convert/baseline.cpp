#include "hostcopy/convert/number_kernels.hpp"
#include "hostcopy/convert/step_loops.hpp"

namespace devferry::detail::hostcopy {

constinit const NumberKernels kBaselineNumberKernels = numbers::generic_kernels();

}  // namespace devferry::detail::hostcopy
