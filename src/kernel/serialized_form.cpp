// The stored form of a kernel. Numbers are 64-bit little-endian, and a string is its length
// followed by its bytes.
//
//   "DVKERNEL", version, index (a string), the index's CRC32C, then each binary's bytes in turn
//   index:          name, language, boundscheck, count of options, each option,
//                   count of specializations, each specialization
//   specialization: entry point, signature, source, count of binaries, each binary
//   binary:         target, key, length, CRC32C
//
// Binaries are stored outside the index, so that a damaged binary only has to be compiled again.

#include <mutex>
#include <stdexcept>

#include "devferry/error.hpp"
#include "kernel/kernel_state.hpp"
#include "support/crc32c.hpp"
#include "support/fields.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

constexpr std::string_view kMagic = "DVKERNEL";
constexpr std::uint64_t kVersion = 1;

std::string read_index(FieldReader& reader) {
  if (reader.take(kMagic.size()) != kMagic)
    fail<FormatError>("these bytes are not a stored kernel");
  if (const std::uint64_t version = reader.number(); version != kVersion) {
    fail<FormatError>("a stored kernel has format version ", version,
                      ", but this devferry reads version ", kVersion, "; upgrade devferry");
  }
  std::string index = reader.string();
  if (reader.number() != crc32c(index)) {
    fail<FormatError>("a stored kernel is damaged: its source does not match its checksum");
  }
  return index;
}

Specialization read_specialization(FieldReader& index, FieldReader& payloads) {
  std::string name = index.string();
  Signature signature = Signature::parse(index.string());
  Specialization specialization{index.string(), std::move(name), std::move(signature)};
  for (std::uint64_t left = index.number(); left > 0; --left) {
    const std::string target = index.string();
    std::string key = index.string();
    const std::string_view bytes = payloads.take(index.number());
    if (index.number() != crc32c(bytes)) continue;
    specialization.binaries[target] = {std::move(key), std::make_shared<const std::string>(bytes)};
  }
  return specialization;
}

}  // namespace

std::string KernelState::serialize() {
  refresh_binaries();
  return write_stored_form(true);
}

std::string KernelState::serialize_sources() { return write_stored_form(false); }

std::string KernelState::write_stored_form(bool with_binaries) {
  std::string index;
  std::string payloads;
  put_string(index, name_);
  put_string(index, options_.language);
  put_number(index, options_.boundscheck ? 1 : 0);
  put_number(index, options_.compiler_options.size());
  for (const std::string& option : options_.compiler_options) put_string(index, option);

  const std::scoped_lock lock(mutex_);
  put_number(index, specializations_.size());
  for (const Specialization& specialization : specializations_) {
    put_string(index, specialization.name);
    put_string(index, to_string(specialization.signature));
    put_string(index, specialization.source);
    put_number(index, with_binaries ? specialization.binaries.size() : 0);
    if (!with_binaries) continue;
    for (const auto& [target, binary] : specialization.binaries) {
      put_string(index, target);
      put_string(index, binary.key);
      put_number(index, binary.bytes->size());
      put_number(index, crc32c(*binary.bytes));
      payloads += *binary.bytes;
    }
  }

  std::string bytes(kMagic);
  put_number(bytes, kVersion);
  put_string(bytes, index);
  put_number(bytes, crc32c(index));
  return bytes + payloads;
}

std::shared_ptr<KernelState> KernelState::deserialize(std::string_view bytes) {
  FieldReader payloads(bytes, "a stored kernel");
  const std::string index_bytes = read_index(payloads);
  FieldReader index(index_bytes, "a stored kernel");
  try {
    std::string name = index.string();
    Kernel::Options options{.language = index.string(), .boundscheck = index.number() != 0};
    for (std::uint64_t left = index.number(); left > 0; --left) {
      options.compiler_options.push_back(index.string());
    }
    auto state = std::make_shared<KernelState>(std::move(name), std::move(options));
    for (std::uint64_t left = index.number(); left > 0; --left) {
      state->specializations_.push_back(read_specialization(index, payloads));
    }
    index.expect_end();
    payloads.expect_end();
    return state;
  } catch (const std::invalid_argument& error) {
    fail<FormatError>("a stored kernel cannot be read: ", error.what());
  }
}

}  // namespace devferry::detail
