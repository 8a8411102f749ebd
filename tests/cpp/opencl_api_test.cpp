// Checks our own declarations of OpenCL against the official header.

#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <gtest/gtest.h>

#include <type_traits>

#include "backends/opencl/api.hpp"

namespace devferry::detail::opencl {
namespace {

TEST(OpenClApi, ConstantsMatchTheHeader) {
#define DEVFERRY_CHECK(type, name, official, value) \
  EXPECT_TRUE(name == type{official}) << #official;
  DEVFERRY_OPENCL_CONSTANTS(DEVFERRY_CHECK)
#undef DEVFERRY_CHECK
}

TEST(OpenClApi, SignaturesMatchTheHeader) {
#define DEVFERRY_CHECK(name, signature) \
  EXPECT_TRUE((std::is_same_v<decltype(&::name), decltype(Api::name)>)) << #name;
  DEVFERRY_OPENCL_FUNCTIONS(DEVFERRY_CHECK)
  DEVFERRY_OPENCL_OPTIONAL_FUNCTIONS(DEVFERRY_CHECK)
#undef DEVFERRY_CHECK
}

}  // namespace
}  // namespace devferry::detail::opencl
