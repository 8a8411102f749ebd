// Checks our own declarations of OpenCL against the official header.

#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <gtest/gtest.h>

#include <string>
#include <type_traits>

#include "backends/opencl/api.hpp"
#include "devferry/error.hpp"

namespace devferry::detail::opencl {
namespace {

TEST(OpenClApi, ConstantsMatchTheHeader) {
#define DEVFERRY_CHECK(type, name, official, value) \
  EXPECT_TRUE(name == type{official}) << #official;
  DEVFERRY_OPENCL_CONSTANTS(DEVFERRY_CHECK)
#undef DEVFERRY_CHECK
}

std::string message_for(Status status) {
  try {
    check(status, "clCall");
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

TEST(OpenClApi, FailuresHaveTheirOfficialNames) {
  EXPECT_EQ(message_for(CL_INVALID_ARG_SIZE),
            "clCall failed with OpenCL error -51, CL_INVALID_ARG_SIZE");
  EXPECT_EQ(message_for(CL_OUT_OF_HOST_MEMORY),
            "clCall ran out of memory (OpenCL error -6, CL_OUT_OF_HOST_MEMORY)");
  EXPECT_EQ(message_for(-9999), "clCall failed with OpenCL error -9999");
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
