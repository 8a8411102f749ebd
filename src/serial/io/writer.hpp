#pragma once

// Writes one planned file to a sink, in parts that suit the sink.

#include "serial/format/header_writer.hpp"
#include "serial/io/executor.hpp"

namespace devferry::detail {

/// Fills in the checksums of `plan.head`, and leaves the sink flushed but not committed.
void write_file(PlannedFile& plan, Sink& sink, Meter& meter);

/// A checksum of each array's elements in C order, whatever its layout and device.
std::vector<std::uint32_t> checksums_of(std::span<const Array> arrays);

/// Replaces `path` with the planned file. The last report of progress can still cancel that.
void replace_file(Store& store, const std::filesystem::path& path, PlannedFile& plan, bool durable,
                  const Progress& progress);

}  // namespace devferry::detail
