// Checks devferry's own declarations against DLPack's header, and uses the public functions as a
// program with that header would.

#include "devferry/dlpack.hpp"

#include <dlpack/dlpack.h>
#include <gmock/gmock.h>

#include <array>
#include <cstddef>
#include <map>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "exchange/dlpack_abi.hpp"
#include "layout/standard_types.hpp"
#include "test_devices.hpp"

namespace devferry::testing {
namespace {

namespace ours = detail::dlpack;

#define EXPECT_SAME_FIELD(Ours, field, Official, official_field)              \
  EXPECT_EQ(offsetof(ours::Ours, field), offsetof(Official, official_field)); \
  EXPECT_EQ(sizeof(ours::Ours{}.field), sizeof(std::declval<Official>().official_field))

TEST(DlpackAbi, TensorsHaveTheOfficialLayout) {
  EXPECT_EQ(sizeof(ours::Tensor), sizeof(DLTensor));
  EXPECT_SAME_FIELD(Tensor, data, DLTensor, data);
  EXPECT_SAME_FIELD(Tensor, device.type, DLTensor, device.device_type);
  EXPECT_SAME_FIELD(Tensor, device.index, DLTensor, device.device_id);
  EXPECT_SAME_FIELD(Tensor, ndim, DLTensor, ndim);
  EXPECT_SAME_FIELD(Tensor, dtype.code, DLTensor, dtype.code);
  EXPECT_SAME_FIELD(Tensor, dtype.bits, DLTensor, dtype.bits);
  EXPECT_SAME_FIELD(Tensor, dtype.lanes, DLTensor, dtype.lanes);
  EXPECT_SAME_FIELD(Tensor, shape, DLTensor, shape);
  EXPECT_SAME_FIELD(Tensor, strides, DLTensor, strides);
  EXPECT_SAME_FIELD(Tensor, byte_offset, DLTensor, byte_offset);
}

TEST(DlpackAbi, ManagedTensorsHaveTheOfficialLayout) {
  EXPECT_EQ(sizeof(ours::LegacyTensor), sizeof(DLManagedTensor));
  EXPECT_SAME_FIELD(LegacyTensor, tensor, DLManagedTensor, dl_tensor);
  EXPECT_SAME_FIELD(LegacyTensor, context, DLManagedTensor, manager_ctx);
  EXPECT_SAME_FIELD(LegacyTensor, deleter, DLManagedTensor, deleter);

  EXPECT_EQ(sizeof(ours::VersionedTensor), sizeof(DLManagedTensorVersioned));
  EXPECT_SAME_FIELD(VersionedTensor, major, DLManagedTensorVersioned, version.major);
  EXPECT_SAME_FIELD(VersionedTensor, minor, DLManagedTensorVersioned, version.minor);
  EXPECT_SAME_FIELD(VersionedTensor, context, DLManagedTensorVersioned, manager_ctx);
  EXPECT_SAME_FIELD(VersionedTensor, deleter, DLManagedTensorVersioned, deleter);
  EXPECT_SAME_FIELD(VersionedTensor, flags, DLManagedTensorVersioned, flags);
  EXPECT_SAME_FIELD(VersionedTensor, tensor, DLManagedTensorVersioned, dl_tensor);
}

TEST(DlpackAbi, TheExchangeTableHasTheOfficialLayout) {
  EXPECT_SAME_FIELD(ExchangeTable, major, DLPackExchangeAPI, header.version.major);
  EXPECT_SAME_FIELD(ExchangeTable, minor, DLPackExchangeAPI, header.version.minor);
  EXPECT_SAME_FIELD(ExchangeTable, describe, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
  ::testing::StaticAssertTypeEq<DLPackDLTensorFromPyObjectNoSync, int (*)(void*, DLTensor*)>();
}

#undef EXPECT_SAME_FIELD

TEST(DlpackAbi, ConstantsHaveTheOfficialValues) {
  EXPECT_EQ(ours::kMajorVersion, DLPACK_MAJOR_VERSION);
  EXPECT_LE(ours::kMinorVersion, DLPACK_MINOR_VERSION);
  EXPECT_EQ(ours::kReadOnly, DLPACK_FLAG_BITMASK_READ_ONLY);
  EXPECT_EQ(ours::kCopied, DLPACK_FLAG_BITMASK_IS_COPIED);
  EXPECT_EQ(ours::kCpu, kDLCPU);
  EXPECT_EQ(ours::kCuda, kDLCUDA);
  EXPECT_EQ(ours::kCudaHost, kDLCUDAHost);
  EXPECT_EQ(ours::kOpenCl, kDLOpenCL);
  EXPECT_EQ(ours::kCudaManaged, kDLCUDAManaged);
  EXPECT_EQ(ours::kOneApi, kDLOneAPI);
}

TEST(DlpackAbi, TypesHaveTheOfficialCodes) {
  const std::map<std::string_view, DLDataTypeCode> codes{
      {"int", kDLInt},
      {"uint", kDLUInt},
      {"float", kDLFloat},
      {"bfloat", kDLBfloat},
      {"complex", kDLComplex},
      {"bool", kDLBool},
      {"float8_e3m4", kDLFloat8_e3m4},
      {"float8_e4m3", kDLFloat8_e4m3},
      {"float8_e4m3b11fnuz", kDLFloat8_e4m3b11fnuz},
      {"float8_e4m3fn", kDLFloat8_e4m3fn},
      {"float8_e4m3fnuz", kDLFloat8_e4m3fnuz},
      {"float8_e5m2", kDLFloat8_e5m2},
      {"float8_e5m2fnuz", kDLFloat8_e5m2fnuz},
      {"float8_e8m0fnu", kDLFloat8_e8m0fnu},
      {"float6_e2m3fn", kDLFloat6_e2m3fn},
      {"float6_e3m2fn", kDLFloat6_e3m2fn},
      {"float4_e2m1fn", kDLFloat4_e2m1fn}};
  for (const detail::StandardType& standard : detail::kStandardTypes) {
    const std::string_view name = standard.name;
    const auto family = codes.contains(name) ? name : name.substr(0, name.find_first_of("1368"));
    EXPECT_EQ(standard.dlpack_code, codes.at(family)) << name;
    if (standard.bits < 8) continue;
    DLManagedTensorVersioned* exported = to_dlpack(Array::empty({1}, DType(name), {Device("cpu")}));
    const DLDataType type = exported->dl_tensor.dtype;
    EXPECT_EQ(type.code, codes.at(family)) << name;
    EXPECT_EQ(type.bits, 8 * DType(name).itemsize()) << name;
    EXPECT_EQ(type.lanes, 1) << name;
    EXPECT_EQ(from_dlpack(exported).dtype(), DType(name));
  }
}

/// The transpose of a 2 x 3 matrix of bytes that starts at the second of `bytes`.
template <class Managed>
struct Producer {
  Producer() {
    managed.dl_tensor = {bytes.data(), {kDLCPU, 0},    2, {kDLUInt, 8, 1},
                         shape.data(), strides.data(), 1};
    managed.manager_ctx = this;
    managed.deleter = [](Managed* self) { ++static_cast<Producer*>(self->manager_ctx)->deletions; };
    if constexpr (requires { managed.version; }) managed.version = {1, 0};
  }

  Bytes bytes{9, 0, 1, 2, 3, 4, 5};
  std::array<std::int64_t, 2> shape{3, 2};
  std::array<std::int64_t, 2> strides{1, 3};
  Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): it is set above.
  int deletions = 0;
};

template <class Managed>
void expect_a_view_that_frees_its_tensor_once() {
  Producer<Managed> producer;
  {
    const Array last_row = from_dlpack(&producer.managed).index({Slice{2, 3}});
    Bytes values{7, 8};
    copy(last_row, Array(wrap(values)));
    EXPECT_EQ(producer.deletions, 0);
  }
  EXPECT_EQ(producer.bytes, (Bytes{9, 0, 1, 7, 3, 4, 8}));
  EXPECT_EQ(producer.deletions, 1);
}

TEST(Dlpack, AnImportIsAViewThatFreesItsTensorOnce) {
  expect_a_view_that_frees_its_tensor_once<DLManagedTensor>();
  expect_a_view_that_frees_its_tensor_once<DLManagedTensorVersioned>();
}

TEST(Dlpack, ReadOnlyGoesBothWays) {
  Producer<DLManagedTensorVersioned> producer;
  producer.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  DLManagedTensorVersioned* again = to_dlpack(from_dlpack(&producer.managed));
  EXPECT_EQ(again->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
  EXPECT_THROW(fill(from_dlpack(again).buffer(), 0), std::invalid_argument);
  EXPECT_EQ(producer.deletions, 1);
}

TEST(Dlpack, ARefusedTensorIsStillFreed) {
  using Managed = DLManagedTensorVersioned;
  for (const auto spoil : std::initializer_list<void (*)(Managed&)>{
           [](Managed& tensor) { tensor.version.major = 2; },
           [](Managed& tensor) { tensor.dl_tensor.ndim = -1; },
           [](Managed& tensor) { tensor.dl_tensor.shape = nullptr; },
           [](Managed& tensor) { tensor.dl_tensor.dtype.lanes = 4; },
           [](Managed& tensor) { tensor.dl_tensor.device.device_type = kDLMetal; },
           [](Managed& tensor) { tensor.dl_tensor.data = nullptr; },
           [](Managed& tensor) { tensor.dl_tensor.data = reinterpret_cast<void*>(40); }}) {
    Producer<Managed> producer;
    spoil(producer.managed);
    EXPECT_THROW(from_dlpack(&producer.managed), BufferError);
    EXPECT_EQ(producer.deletions, 1);
  }
  EXPECT_THROW(from_dlpack(static_cast<Managed*>(nullptr)), std::invalid_argument);
}

TEST(Dlpack, AnExportToTheHostFollowsQueuedWork) {
  for (const std::string& spec : kDeviceSpecs) {
    const Queue queue{Device(spec)};
    const Buffer buffer = upload(Bytes(8, 1), {queue.device()});
    fill(buffer, 2, queue);
    DLManagedTensorVersioned* tensor = to_dlpack(Array(buffer), {.to_host = true});
    const auto* first = static_cast<std::uint8_t*>(tensor->dl_tensor.data);
    EXPECT_EQ(tensor->dl_tensor.device.device_type, kDLCPU) << spec;
    EXPECT_EQ(tensor->flags, spec == "cpu" ? 0 : DLPACK_FLAG_BITMASK_IS_COPIED) << spec;
    EXPECT_EQ(Bytes(first, first + tensor->dl_tensor.shape[0]), Bytes(8, 2)) << spec;
    tensor->deleter(tensor);
  }
}

TEST(Dlpack, NegativeStridesNeedACopy) {
  const Array reversed = Array(upload({1, 2, 3}, {Device("cpu")})).index({Slice{.step = -1}});
  EXPECT_THROW(to_dlpack(reversed, {.copy = false}), BufferError);
  EXPECT_EQ(download(from_dlpack(to_dlpack(reversed)).buffer()), (Bytes{3, 2, 1}));
}

}  // namespace
}  // namespace devferry::testing
