#include "serial/io/local_store.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <utility>

#include "runtime/interruption.hpp"
#include "serial/io/atomic_file.hpp"
#include "serial/io/local_file.hpp"
#include "support/fork.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

/// The descriptors of the held folders. A forked child must not keep them: if the parent were
/// killed, its locks would then outlive it, and the restarted job would wait for the orphan.
class HeldDescriptors {
 public:
  static HeldDescriptors& get() {
    static HeldDescriptors& held = *new HeldDescriptors;
    return held;
  }

  Descriptor open(const fs::path& folder) {
    const std::scoped_lock lock(mutex_);
    Descriptor opened(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!opened) fail_on_file("cannot save", folder);
    numbers_.push_back(opened.number());
    return opened;
  }

  void close(Descriptor& folder) {
    const std::scoped_lock lock(mutex_);
    std::erase(numbers_, folder.number());
    folder = Descriptor();
  }

  /// The numbers stay in use, since the thread that forked may go on to close one.
  static void replace_in_child() {
    if (get().numbers_.empty()) return;
    const Descriptor harmless(::open("/", O_PATH | O_CLOEXEC));
    for (const int number : get().numbers_) dup3(harmless.number(), number, O_CLOEXEC);
  }

 private:
  Mutex mutex_;
  std::vector<int> numbers_;
};

[[maybe_unused]] const int kRegistered =
    (HeldDescriptors::get(), pthread_atfork(nullptr, nullptr, HeldDescriptors::replace_in_child));

class HeldFolder {
 public:
  explicit HeldFolder(fs::path path) : path_(std::move(path)) {
    check_path(path_);
    is_new_ = mkdir(path_.c_str(), 0777) == 0;
    if (!is_new_ && errno != EEXIST) fail_on_file("cannot create", path_);
    folder_ = HeldDescriptors::get().open(path_);
    if (is_new_) sync_folder(folder_, "..");
  }

  void lock() {
    // A file system without locks fails in another way, and the save goes ahead.
    const auto has_lock = [&] {
      return flock(folder_.number(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
    };
    poll_interruptibly(has_lock);
    while (flock(folder_.number(), LOCK_EX) != 0 && errno == EINTR) {
    }
    is_locked_ = true;
  }

  ~HeldFolder() {
    if (is_new_ && is_locked_) rmdir(path_.c_str());  // This succeeds only if it is empty.
    // Unlock explicitly, because a child that has only just been forked still has the descriptor.
    flock(folder_.number(), LOCK_UN);
    HeldDescriptors::get().close(folder_);
  }

  HeldFolder(const HeldFolder&) = delete;
  HeldFolder& operator=(const HeldFolder&) = delete;

 private:
  fs::path path_;
  bool is_new_ = false;
  bool is_locked_ = false;
  Descriptor folder_;
};

class LocalStore final : public Store {
 public:
  explicit LocalStore(AtomicFile::Options options = {}) : options_(std::move(options)) {}

  std::unique_ptr<Source> open(const fs::path& file) override {
    check_path(file);
    return std::make_unique<LocalFile>(file);
  }

  std::unique_ptr<Sink> create(const fs::path& file, std::int64_t nbytes, bool durable) override {
    AtomicFile::Options options = options_;
    options.durable = durable;
    return std::make_unique<AtomicFile>(file, nbytes, options);
  }

  std::optional<std::vector<std::string>> list(const fs::path& path) override {
    check_path(path);
    std::error_code ignored;
    if (!fs::is_directory(path, ignored)) return std::nullopt;
    std::vector<std::string> names;
    for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
      names.push_back(entry.path().filename());
    }
    return names;
  }

  std::shared_ptr<void> hold_folder(const fs::path& folder) override {
    auto held = std::make_shared<HeldFolder>(folder);
    held->lock();
    return held;
  }

  bool remove(const fs::path& file) override {
    return unlink(file.c_str()) == 0 || errno == ENOENT;
  }

  void remove_folder(const fs::path& folder) override { rmdir(folder.c_str()); }

  bool link(const fs::path& file, const fs::path& name) override {
    return ::link(file.c_str(), name.c_str()) == 0;
  }

 private:
  AtomicFile::Options options_;
};

}  // namespace

void make_folders(const fs::path& folder) {
  check_path(folder);
  std::error_code missing;
  if (folder.empty() || fs::exists(folder, missing)) return;
  make_folders(folder.parent_path());
  if (mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) fail_on_file("cannot create", folder);
  sync_folder(open_folder_of(folder), ".");
}

Store& local_store() {
  static auto& store = *new LocalStore;
  return store;
}

std::unique_ptr<Store> local_folder_store(const fs::path& predecessor) {
  return std::make_unique<LocalStore>(
      AtomicFile::Options{.follows_links = false, .predecessor = predecessor});
}

}  // namespace devferry::detail
