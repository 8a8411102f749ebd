#include "bindings/storage/stores.hpp"

#include <cstring>
#include <system_error>
#include <utility>

#include "bindings/common/arguments.hpp"
#include "serial/io/input_file.hpp"
#include "serial/io/local_store.hpp"
#include "serial/save.hpp"

namespace devferry::python {
namespace {

namespace fs = std::filesystem;

fs::path to_path(nb::handle value) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(value.ptr(), static_cast<void*>(&encoded)) == 0) {
    throw nb::python_error();
  }
  return nb::steal<nb::bytes>(encoded).c_str();
}

nb::object from_path(const fs::path& path) {
  return checked(PyUnicode_DecodeFSDefault(path.c_str()));
}

Pace pace_of(nb::handle file) {
  return {to_integer(file.attr("request_bytes"), "request_bytes"),
          nb::cast<int>(file.attr("depth"))};
}

// Both classes pass copies of the bytes, because Python code could keep a view of the staging
// memory for longer than that lives.

class PySource final : public Source {
 public:
  explicit PySource(nb::handle source)
      : source_(source),
        size_(to_integer(source.attr("size"), "a file's size")),
        pace_(pace_of(source)) {}

  std::int64_t size() const override { return size_; }
  Pace pace() const override { return pace_; }

  void read(std::int64_t offset, std::span<std::byte> out) const override {
    const GilHeld gil;
    const auto bytes = nb::cast<nb::bytes>(source_["read"](offset, out.size()));
    if (bytes.size() != out.size())
      fail<Error>("a store gave ", bytes.size(), " bytes for ", out.size());
    const void* data = bytes.data();
    without_gil([&] { std::memcpy(out.data(), data, out.size()); });
  }

  void confirm() const override {
    const GilHeld gil;
    const nb::object reason = source_["change"]();
    if (!reason.is_none()) throw FormatError(to_text(reason, "a reason"));
  }

 private:
  Kept source_;
  std::int64_t size_;
  Pace pace_;
};

class PySink final : public Sink {
 public:
  explicit PySink(nb::handle sink)
      : sink_(sink),
        pace_(pace_of(sink)),
        is_sequential_(nb::cast<bool>(sink.attr("is_sequential"))) {}

  ~PySink() override {
    if (is_committed_) return;
    const GilHeld gil;
    try {
      sink_["discard"]();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("discarding a failed save");
    }
  }

  PySink(const PySink&) = delete;
  PySink& operator=(const PySink&) = delete;

  Pace pace() const override { return pace_; }
  bool is_sequential() const override { return is_sequential_; }

  void write(std::int64_t offset, std::span<const std::byte> bytes) override {
    const GilHeld gil;
    const nb::object copy = checked(PyBytes_FromStringAndSize(nullptr, std::ssize(bytes)));
    char* data = PyBytes_AS_STRING(copy.ptr());
    without_gil([&] { std::memcpy(data, bytes.data(), bytes.size()); });
    sink_["write"](offset, copy);
  }

  void commit() override {
    const GilHeld gil;
    sink_["commit"]();
    is_committed_ = true;
  }

 private:
  Kept sink_;
  Pace pace_;
  bool is_sequential_;
  bool is_committed_ = false;
};

class PyStore final : public detail::SharedStore {
 public:
  explicit PyStore(nb::handle store) : store_(store) {}

  std::unique_ptr<Source> open(const fs::path& file) override {
    const GilHeld gil;
    try {
      return std::make_unique<PySource>(store_["open"](from_path(file)));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_FileNotFoundError)) throw;
      throw fs::filesystem_error("cannot open", file,
                                 std::make_error_code(std::errc::no_such_file_or_directory));
    }
  }

  std::unique_ptr<Sink> create(const fs::path& file, std::int64_t nbytes, bool durable) override {
    const GilHeld gil;
    return std::make_unique<PySink>(store_["create"](from_path(file), nbytes, durable));
  }

  std::optional<std::vector<std::string>> list(const fs::path& path) override {
    const GilHeld gil;
    const nb::object listed = store_["names_in"](from_path(path));
    if (listed.is_none()) return std::nullopt;
    std::vector<std::string> names;
    for (const nb::handle name : listed) names.push_back(to_path(name));
    return names;
  }

  std::shared_ptr<void> hold_folder(const fs::path& folder) override {
    const GilHeld gil;
    store_["make_folder"](from_path(folder));
    return nullptr;
  }

  bool remove(const fs::path& file) override {
    const GilHeld gil;
    return nb::cast<bool>(store_["remove"](from_path(file)));
  }

  void remove_folder(const fs::path& folder) override {
    const GilHeld gil;
    store_["remove_folder"](from_path(folder));
  }

 private:
  Kept store_;
};

}  // namespace

Location::Location(nb::handle pair) : path_(to_path(pair[1])) {
  const nb::object store = pair[0];
  store_ =
      store.is_none() ? detail::borrowed(detail::local_store()) : std::make_shared<PyStore>(store);
}

}  // namespace devferry::python
