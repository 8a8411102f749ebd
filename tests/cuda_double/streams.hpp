#pragma once

// Work runs only when a caller waits for it, or for work that depends on it. So a missing wait
// gives stale data every time, rather than once in a while.

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "capture.hpp"
#include "driver.hpp"
#include "memory.hpp"

namespace cuda_double {

/// The point in a stream after its first `count` commands.
struct Point {
  std::shared_ptr<Stream> stream = nullptr;
  std::uint64_t count = 0;
};

/// The allocations that a command uses. Null stands for pageable memory.
using Operands = std::vector<std::shared_ptr<Allocation>>;

struct Command {
  std::vector<Point> after = {};
  Operands operands = {};
  std::function<void()> run = nullptr;
};

struct Stream {
  Context* context = nullptr;
  bool blocking = true;  ///< Ordered with the legacy stream.
  std::deque<Command> pending = {};
  std::uint64_t completed = 0;
  std::uint64_t polled = 0;     ///< The furthest point that a query has found not ready.
  CapturedPoint captured = {};  ///< Its end, while it is in a capture.
};

/// Chooses the default stream that a null handle stands for on this thread.
void set_null_stream(CUstream meaning);

/// The stream behind a handle. The default streams are those of the current context.
std::shared_ptr<Stream> stream_of(CUstream handle);

/// The stream behind a handle, which must belong to the current context.
std::shared_ptr<Stream> current_stream(CUstream handle);

/// Enqueues work, or drops it if the stream is in a capture.
void submit(const std::shared_ptr<Stream>& stream, Operands operands, std::function<void()> run);

/// Blocks the host until a new command on `stream` could start, as a synchronous copy does.
void drain(const std::shared_ptr<Stream>& stream);

}  // namespace cuda_double
