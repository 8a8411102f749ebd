#include "support/random.hpp"

#include <sys/random.h>

#include <cerrno>
#include <system_error>

#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail {

std::uint64_t random_number() {
  std::uint64_t number = 0;
  if (getrandom(&number, sizeof number, 0) != sizeof number) {
    fail<DeviceError>("drawing a random number failed: ", std::generic_category().message(errno));
  }
  return number;
}

}  // namespace devferry::detail
