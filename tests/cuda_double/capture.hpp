#pragma once

// The rules of stream capture. Captured work is counted and dropped, because the double cannot
// launch a graph. A call that breaks a rule invalidates the captures that it conflicts with.

#include <cstddef>
#include <memory>
#include <set>

#include "driver.hpp"

namespace cuda_double {

struct Capture;

/// A point in a capture: the end of a capturing stream, or what an event recorded there.
struct CapturedPoint {
  std::shared_ptr<Capture> capture = nullptr;  ///< Null outside a capture.
  std::set<std::size_t> nodes = {};            ///< All the nodes that come before the point.

  explicit operator bool() const { return capture != nullptr; }
};

/// Adds a command to the capture that `stream` is in.
void capture_command(Stream& stream);

/// The end of a capturing stream, for an event to record.
CapturedPoint capture_record(const Stream& stream);

/// Makes `stream` wait for an event, when either of them is in a capture. `event` is empty if the
/// event was recorded outside a capture.
void capture_wait(const std::shared_ptr<Stream>& stream, const CapturedPoint& event);

/// Ends the capture that began on `stream`, if there is one, because the stream is being destroyed.
void abandon_capture(const Stream& stream);

/// Refuses the call with `code` if `point` is in a capture.
void refuse_if_captured(const CapturedPoint& point, CUresult code, const char* rule);

/// Refuses the call if `stream` is a legacy stream that is ordered with a capturing stream.
void refuse_implicit_capture(const Stream& stream);

/// Refuses a call that involves every stream of `context`, if one of them is capturing.
void refuse_if_any_stream_captures(const Context& context);

/// Refuses a call that cuda.h calls "potentially unsafe", if the capture modes prohibit it.
void refuse_if_unsafe();

}  // namespace cuda_double
