// Compiles only if our own declarations agree with dpctl's headers.

#include <dpctl_sycl_context_interface.h>
#include <dpctl_sycl_device_interface.h>
#include <dpctl_sycl_device_manager.h>
#include <dpctl_sycl_device_selector_interface.h>
#include <dpctl_sycl_event_interface.h>
#include <dpctl_sycl_extension_interface.h>
#include <dpctl_sycl_kernel_bundle_interface.h>
#include <dpctl_sycl_kernel_interface.h>
#include <dpctl_sycl_queue_interface.h>
#include <dpctl_sycl_usm_interface.h>
#include <dpctl_utils.h>

#include <type_traits>

#include "backends/sycl/api.hpp"

namespace devferry::detail::sycl {

/// `T`, with each enumeration replaced by the integer type that devferry passes for it.
template <class T>
struct Plain {
  using Type = std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(Enum), Enum, T>;
};

template <class T>
  requires std::is_enum_v<T>
struct Plain<const T*> {
  using Type = const typename Plain<T>::Type*;
};

template <class Result, class... Parameters>
struct Plain<Result (*)(Parameters...)> {
  using Type = typename Plain<Result>::Type (*)(typename Plain<Parameters>::Type...);
};

#define DEVFERRY_CHECK(name, official, value) static_assert(name == Enum{::official});
DEVFERRY_SYCL_CONSTANTS(DEVFERRY_CHECK)
#undef DEVFERRY_CHECK

#define DEVFERRY_CHECK(name, signature) \
  static_assert(std::is_same_v<Plain<decltype(&::name)>::Type, decltype(Api::name)>, #name);
DEVFERRY_SYCL_FUNCTIONS(DEVFERRY_CHECK)
#undef DEVFERRY_CHECK

static_assert(sizeof(LocalAccessor) == sizeof(MDLocalAccessor) &&
              offsetof(LocalAccessor, type) == offsetof(MDLocalAccessor, dpctl_type_id) &&
              offsetof(LocalAccessor, extent0) == offsetof(MDLocalAccessor, dim0));

}  // namespace devferry::detail::sycl
