// Checks devferry's own declarations against NVIDIA's headers.

#include <cuda.h>
#include <gtest/gtest.h>
#include <nvrtc.h>

#include <cstddef>
#include <type_traits>

#include "backends/cuda/api.hpp"
#include "backends/cuda/binary.hpp"
#include "devferry/error.hpp"

namespace devferry::detail::cuda {
namespace {

/// Maps a type from NVIDIA's headers to the type that api.hpp uses for it.
template <class T>
struct Declared {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <class T>
struct Declared<T*> {
  using Type = typename Declared<T>::Type*;
};
template <class Result, class... Parameters>
struct Declared<Result(Parameters...)> {
  using Type = typename Declared<Result>::Type(typename Declared<Parameters>::Type...);
};
template <>
struct Declared<const CUDA_MEMCPY2D> {
  using Type = const Copy2D;
};
template <>
struct Declared<const CUDA_MEMCPY3D> {
  using Type = const Copy3D;
};
template <>
struct Declared<CUuuid> {
  using Type = Uuid;
};
template <>
struct Declared<const CUmemAllocationProp> {
  using Type = const AllocationProperties;
};
template <>
struct Declared<const CUmemAccessDesc> {
  using Type = const AccessRule;
};

template <class Official, class Ours>
constexpr bool kMatches = std::is_same_v<typename Declared<Official>::Type, Ours>;

TEST(CudaApi, FunctionsHaveTheOfficialSignatures) {
#define CHECK(name, Result, ...) \
  EXPECT_TRUE((kMatches<decltype(::name), Result(__VA_ARGS__)>)) << #name;
  DEVFERRY_CUDA_FUNCTIONS(CHECK)
  DEVFERRY_LATER_CUDA_FUNCTIONS(CHECK)
  DEVFERRY_NVRTC_FUNCTIONS(CHECK)
#undef CHECK
}

TEST(CudaApi, AMissingSuffixWouldBeNoticed) {
  EXPECT_FALSE((kMatches<decltype(::cuMemAlloc), int(Address*, std::size_t)>));
}

TEST(CudaApi, ConstantsHaveTheOfficialValues) {
#define CHECK(name, official, value) EXPECT_EQ(name, static_cast<int>(official)) << #official;
  DEVFERRY_CUDA_CONSTANTS(CHECK)
#undef CHECK
}

#define CHECK_FIELD(ours, official)                                           \
  EXPECT_EQ(offsetof(Ours, ours), offsetof(Official, official)) << #official; \
  EXPECT_EQ(sizeof(Ours().ours), sizeof(Official().official)) << #official
#define CHECK_SIDE(side)                           \
  CHECK_FIELD(side.x, side##XInBytes);             \
  CHECK_FIELD(side.y, side##Y);                    \
  CHECK_FIELD(side.memory_type, side##MemoryType); \
  CHECK_FIELD(side.host, side##Host);              \
  CHECK_FIELD(side.device, side##Device);          \
  CHECK_FIELD(side.pitch, side##Pitch)

template <class Ours, class Official>
void check_common_fields() {
  EXPECT_EQ(sizeof(Ours), sizeof(Official));
  CHECK_SIDE(src);
  CHECK_SIDE(dst);
  CHECK_FIELD(width, WidthInBytes);
  CHECK_FIELD(height, Height);
}

TEST(CudaApi, StructuresHaveTheOfficialLayout) {
  using Ours = Copy3D;
  using Official = CUDA_MEMCPY3D;
  check_common_fields<Copy2D, CUDA_MEMCPY2D>();
  check_common_fields<Ours, Official>();
  CHECK_FIELD(src.slice_rows, srcHeight);
  CHECK_FIELD(dst.slice_rows, dstHeight);
  CHECK_FIELD(depth, Depth);
}

TEST(CudaApi, AllocationPropertiesHaveTheOfficialLayout) {
  using Ours = AllocationProperties;
  using Official = CUmemAllocationProp;
  EXPECT_EQ(sizeof(Ours), sizeof(Official));
  CHECK_FIELD(type, type);
  CHECK_FIELD(handle_types, requestedHandleTypes);
  CHECK_FIELD(location.type, location.type);
  CHECK_FIELD(location.ordinal, location.id);
  CHECK_FIELD(flags, allocFlags);
  EXPECT_EQ(sizeof(Uuid), sizeof(CUuuid));
}

TEST(CudaApi, AccessRulesHaveTheOfficialLayout) {
  using Ours = AccessRule;
  using Official = CUmemAccessDesc;
  EXPECT_EQ(sizeof(Ours), sizeof(Official));
  CHECK_FIELD(location, location);
  CHECK_FIELD(flags, flags);
}

TEST(CudaBinary, KeepsItsEncoding) {
  const std::string stored("devferry-cuda-1 3 2\na\0\nde", 25);
  const Binary binary = Binary::decode(stored);
  EXPECT_EQ(binary.cubin, std::string("a\0\n", 3));
  EXPECT_EQ(binary.ptx, "de");
  EXPECT_EQ(binary.encode(), stored);
}

TEST(CudaBinary, RefusesEveryTruncation) {
  const std::string whole = Binary{"cubin", "ptx"}.encode();
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(Binary::decode(whole.substr(0, size)), CompileError) << size;
  }
}

}  // namespace
}  // namespace devferry::detail::cuda
