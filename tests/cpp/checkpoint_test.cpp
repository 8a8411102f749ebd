#include "devferry/checkpoint.hpp"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <limits>
#include <random>

#include "serial/format/header.hpp"
#include "serial/io/atomic_file.hpp"
#include "serial/packing/snapshot.hpp"
#include "support/crc32c.hpp"
#include "support/files.hpp"
#include "test_devices.hpp"

namespace devferry::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Array bytes_on(const std::string& spec, const Bytes& bytes) {
  return Array(upload(bytes, {.device = Device(spec)}));
}

Bytes values_of(const Array& array) { return download(array.copy(Order::C).buffer()); }

class CheckpointTest : public ::testing::Test {
 protected:
  CheckpointTest() { fs::create_directories(folder); }
  ~CheckpointTest() override { fs::remove_all(folder); }

  std::ptrdiff_t file_count() const { return std::distance(fs::directory_iterator(folder), {}); }

  const fs::path folder = fs::temp_directory_path() / ("devferry-test-" + std::to_string(getpid()));
  const fs::path path = folder / "state.safetensors";
};

TEST_F(CheckpointTest, TreesComeBackOnEachDevice) {
  for (const std::string& spec : kDeviceSpecs) {
    const Array weights = bytes_on(spec, pattern(5'000'000, 1)).reshape({1000, -1});
    const Array column = weights.index({Slice{.step = -1}, 7});
    save(path,
         Tree::Dict{{"model", Tree::List{weights, column, weights.copy().transpose()}},
                    {3, Tree::Tuple{{1.5, "text", true, nullptr}}},
                    {"most", std::numeric_limits<std::uint64_t>::max()}},
         {.metadata = {{"run", "first"}}, .durable = false});

    const Tree tree = load(path);
    const Tree& model = tree.at("model");
    EXPECT_EQ(model.at(0).get<Array>().device(), Device(spec));
    EXPECT_EQ(model.at(0).get<Array>().buffer().memory(),
              model.at(1).get<Array>().buffer().memory());
    EXPECT_EQ(values_of(model.at(1).get<Array>()), values_of(column));
    EXPECT_TRUE(values_of(model.at(2).get<Array>()) == values_of(weights.transpose()));
    EXPECT_EQ(tree.at(3).at(0).get<double>(), 1.5);
    EXPECT_EQ(tree.at(3).at(1).get<std::string>(), "text");
    EXPECT_EQ(tree.at("most").get<Tree::BigInteger>().hex, "0xffffffffffffffff");
    EXPECT_THROW(tree.at(3).at(2).get<std::int64_t>(), TypeError);
    EXPECT_THROW(tree.at("3"), std::out_of_range);

    const Checkpoint file = open(path);
    EXPECT_THAT(file.names(), ElementsAre("model.0", "model.1", "model.2"));
    EXPECT_EQ(file.metadata().at("run"), "first");
    const Checkpoint::Entry entry = file.at("model.0").index({Slice{.step = -1}, 7});
    EXPECT_EQ(values_of(entry.read()), values_of(column));
    file.close();
    EXPECT_THROW(entry.read(), std::invalid_argument);
  }
}

TEST_F(CheckpointTest, RefusesWhatCouldNotBeReadBack) {
  const Tree inner = Tree::List{};
  for (const Tree& tree :
       Tree::List{"\xff", Tree::Dict{{1.5, 1}}, Tree::Dict{{"a", inner}, {"a", inner}},
                  Tree::BigInteger{"0x1"}, Tree::Scalar{DType("int32"), "x"}}) {
    EXPECT_THROW(save(path, tree), std::invalid_argument);
  }
  EXPECT_THROW(load(path), fs::filesystem_error);
  EXPECT_EQ(file_count(), 0);
}

TEST_F(CheckpointTest, ADeviceErrorLeavesTheOldFile) {
  save(path, 1);
  for (const std::int64_t nbytes : {100, 9'000'000}) {
    const Array array = Array::zeros({nbytes}, DType("uint8"), {.device = Device("delayed:0")});
    delayed_controls().fail_next_transfer = true;
    EXPECT_THROW(save(path, array), DeviceError);
    EXPECT_EQ(load(path).get<std::int64_t>(), 1);
    EXPECT_EQ(file_count(), 1);
  }
}

TEST_F(CheckpointTest, ADeviceErrorFailsALoad) {
  save(path, bytes_on("delayed:0", pattern(100, 1)));
  delayed_controls().fail_next_transfer = true;
  EXPECT_THROW(load(path), DeviceError);
  EXPECT_EQ(values_of(load(path).get<Array>()), pattern(100, 1));
}

TEST_F(CheckpointTest, NamedTemporariesAreSharedOutAndReclaimed) {
  const std::array<std::byte, 1> byte{std::byte{'x'}};
  for (int i = 0; i < 3; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      const detail::AtomicFile abandoned(folder / std::to_string(i), 1, {.try_unnamed = false});
      _exit(0);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
    EXPECT_EQ(file_count(), 1);
  }
  {
    detail::AtomicFile first(path, 1, {.try_unnamed = false});
    const detail::AtomicFile second(path, 1, {.try_unnamed = false});
    EXPECT_EQ(file_count(), 2);
    first.write(0, byte);
    first.commit();
  }
  EXPECT_EQ(detail::read_file(path), "x");
  EXPECT_EQ(file_count(), 1);
}

TEST_F(CheckpointTest, ALargeSaveReclaimsTheOldTemporariesOfOtherHosts) {
  const auto leave = [&](const char* name, int hours_ago) {
    std::ofstream(folder / name) << "left";
    fs::last_write_time(folder / name,
                        fs::file_time_type::clock::now() - std::chrono::hours(hours_ago));
    return folder / name;
  };
  const fs::path stale = leave(".devferry-1-0.tmp", 25);
  const std::array kept{leave(".devferry-2-0.tmp", 25), leave(".devferry-3-0.tmp", 23),
                        leave(".devferry-notes.tmp", 25), leave("4-0.tmp", 25)};
  const detail::Descriptor in_use(::open(kept[0].c_str(), O_RDONLY | O_CLOEXEC));
  ASSERT_EQ(flock(in_use.number(), LOCK_EX), 0);

  const detail::AtomicFile large(path, 16 << 20, {.try_unnamed = false});
  EXPECT_FALSE(fs::exists(stale));
  for (const fs::path& other : kept) EXPECT_TRUE(fs::exists(other)) << other;
}

// The checksum is recomputed after each change, so that the damage reaches the manifest's parser,
// where the sanitizers can catch bad accesses.
TEST_F(CheckpointTest, AResealedHeaderParsesOrIsRefused) {
  const Array array = bytes_on("cpu", pattern(48, 2)).reshape({3, 16});
  const DType pixel = DType::custom("pixel", 4, {{0, 2, 2, true}});
  save(path,
       Tree::Dict{{"a", Tree::Tuple{{array, array.index({1}), array.view(pixel).transpose(),
                                     array.copy(Order::Fortran)}}},
                  {7, Tree::List{0.5, Tree::Scalar{pixel, "abcd"}, Tree::Code{"code"}}}},
       {.durable = false});
  const std::string file = *detail::read_file(path);
  const std::string sound = file.substr(0, detail::head_length(file, std::ssize(file)));

  constexpr std::string_view kLetters = "0123456789-,[]{}\" e";
  std::mt19937 random(1);
  int accepted = 0;
  int leaves = 0;
  for (int i = 0; i < 5000; ++i) {
    std::string head = sound;
    head[random() % head.size()] = kLetters[random() % kLetters.size()];
    detail::write_checksum(detail::header_checksum(head), head.data() + detail::kChecksumAt);
    try {
      const detail::Header header = detail::parse_header(head, std::ssize(file));
      ++accepted;
      for (const detail::StoredLeaf& leaf : header.contents.leaves) {
        ++leaves;
        ASSERT_GE(leaf.layout.span().begin, 0);
        ASSERT_LE(leaf.layout.span().end, header.tensors.at(leaf.tensor).bytes.size());
      }
    } catch (const FormatError&) {  // NOLINT(bugprone-empty-catch): any other exception fails.
    }
  }
  EXPECT_GT(accepted, 0);
  EXPECT_LT(accepted, 2500);
  EXPECT_GT(leaves, 0);
}

TEST_F(CheckpointTest, KernelsNeedTrust) {
  save(path, Tree::Dict{{"step", Kernel("DV_KERNEL void step(int n) {}", "step", "void(int32)")}});
  EXPECT_THAT([&] { load(path); }, ThrowsMessage<FormatError>(HasSubstr("'step' is a kernel")));
  EXPECT_EQ(load(path, {.trust_code = true}).at("step").get<Tree::Code>().kernel().name(), "step");
}

TEST_F(CheckpointTest, LoadIntoFillsByNameAndChecksFirst) {
  for (const std::string& spec : kDeviceSpecs) {
    const Array weights = bytes_on("cpu", pattern(12, 1)).reshape({3, 4});
    save(path, Tree::Dict{{"model.w", weights}, {"step", 7}}, {.durable = false});
    const Array own = Array::zeros({4, 3}, DType("int16"), {.device = Device(spec)}).transpose();
    const Tree target = Tree::Dict{{"model", Tree::Dict{{"w", own}, {"tied", own}}}, {"step", 0}};
    EXPECT_THROW(load_into(path, target), TypeError);
    EXPECT_THAT(
        [&] { load_into(path, Tree::Dict{{"model.w", own.transpose()}, {"other", 1}}); },
        ThrowsMessage<std::invalid_argument>(::testing::AllOf(
            HasSubstr("shape (3, 4)"), HasSubstr("'other' is not"), HasSubstr("'step' is not"))));
    EXPECT_EQ(values_of(own), Bytes(24));

    const Array like = load(path, {.like = target}).at("model").at("tied").get<Array>();
    EXPECT_EQ(like.layout(), own.layout());
    EXPECT_EQ(like.device(), own.device());
    EXPECT_EQ(values_of(own), Bytes(24));
    EXPECT_EQ(load_into(path, target, {.casting = Casting::Safe}).at("step").get<std::int64_t>(),
              7);
    for (const Array& filled : {own, like})
      EXPECT_EQ(values_of(filled), values_of(weights.astype(DType("int16"))));
  }
}

TEST_F(CheckpointTest, ShardsCanBeSelectedConvertedAndMapped) {
  std::array values{1.5F, -2.0F, 0.25F};
  const Array floats = Array::wrap(std::span(values));
  save(folder, Tree::List{floats, floats.copy(), "text"}, {.durable = false, .max_shard_size = 12});
  EXPECT_EQ(file_count(), 3);
  const Tree some = load(folder, {.select = {{"1"}}, .dtype = DType("float64")});
  EXPECT_EQ(some.get<Tree::Dict>().size(), 1);
  EXPECT_EQ(values_of(some.at(1).get<Array>()), values_of(floats.astype(DType("float64"))));
  const Array mapped = load(folder, {.mmap = true}).at(0).get<Array>();
  EXPECT_TRUE(mapped.buffer().readonly());
  EXPECT_EQ(values_of(mapped), values_of(floats));
}

/// Keeps one file in a string. Its odd request size puts no cut on a block or an element.
class StringStore final : public Store {
 public:
  explicit StringStore(bool is_sequential) : is_sequential_(is_sequential) {}

  std::unique_ptr<Source> open(const fs::path& /*file*/) override {
    return std::make_unique<File>(*this, bytes);
  }
  std::unique_ptr<Sink> create(const fs::path& /*file*/, std::int64_t nbytes,
                               bool /*durable*/) override {
    return std::make_unique<File>(*this, std::string(nbytes, '?'));
  }

  std::string bytes;

 private:
  class File final : public Source, public Sink {
   public:
    File(StringStore& store, std::string bytes) : store_(store), bytes_(std::move(bytes)) {}
    Pace pace() const override { return {.request_bytes = 50'001, .depth = 5}; }
    bool is_sequential() const override { return store_.is_sequential_; }
    std::int64_t size() const override { return std::ssize(bytes_); }
    void read(std::int64_t offset, std::span<std::byte> out) const override {
      std::memcpy(out.data(), &bytes_.at(offset), out.size());
    }
    void write(std::int64_t offset, std::span<const std::byte> part) override {
      EXPECT_EQ(offset, is_sequential() ? std::exchange(end_, offset + std::ssize(part))
                                        : offset / 50'001 * 50'001);
      std::memcpy(&bytes_.at(offset), part.data(), part.size());
    }
    void commit() override { store_.bytes = bytes_; }

   private:
    StringStore& store_;
    std::string bytes_;
    std::int64_t end_ = 0;
  };

  bool is_sequential_;
};

TEST_F(CheckpointTest, AStoreGetsTheBytesOfALocalFile) {
  for (const std::string& spec : kDeviceSpecs) {
    const Array wide = bytes_on(spec, pattern(400'000, 1)).view(DType("int64")).reshape({100, -1});
    const Tree tree = Tree::List{wide.transpose(), bytes_on("cpu", pattern(200'003, 2)),
                                 std::string(120'000, 'x')};
    save(path, tree, {.durable = false});
    for (const bool is_sequential : {false, true}) {
      StringStore store(is_sequential);
      save(store, "name", tree);
      EXPECT_TRUE(store.bytes == detail::read_file(path));
      EXPECT_TRUE(values_of(load(store, "name").at(0).get<Array>()) == values_of(wide.transpose()));
      store.bytes.back() ^= 1;
      EXPECT_THROW(open(store, "name").at("1").read(), FormatError);
      EXPECT_EQ(open(store, "name", false).at("1").read().shape(), Dims{200'003});
    }
  }
}

TEST(Crc32c, EveryMethodAgreesAndSharesAddUp) {
  const Bytes bytes = pattern(70'000, 5);
  for (const std::size_t size : {0, 7, 1023, 1024, 1279, 1280, 4099, 69'999}) {
    const std::span whole = std::as_bytes(std::span(bytes)).subspan(1, size);
    const std::span tail = whole.subspan(size / 3);
    EXPECT_EQ(detail::crc32c(whole, 9), detail::crc32c_portable(whole, 9));
    EXPECT_EQ(detail::crc32c_share(detail::crc32c(whole.first(size / 3)), tail.size()) ^
                  detail::crc32c(tail),
              detail::crc32c(whole));
  }
}

TEST(Snapshot, AdjacentViewsTakeOneDownloadAndNoDeviceMemory) {
  const Bytes bytes = pattern(1600, 3);
  const Array whole = bytes_on("delayed:0", bytes).reshape({100, 16});
  for (const Array& parent : {whole, whole.transpose()}) {
    std::vector<Array> views;
    views.reserve(parent.shape()[0]);
    for (std::int64_t i = 0; i < parent.shape()[0]; ++i) views.push_back(parent.index({i}));
    const std::int64_t transfers = delayed_controls().transfers;
    const std::int64_t live_bytes = delayed_controls().live_bytes;
    const detail::Snapshot snapshot = detail::take_snapshot(views);
    EXPECT_EQ(delayed_controls().transfers - transfers, 1);
    EXPECT_EQ(delayed_controls().live_bytes, live_bytes);
    EXPECT_EQ(download(snapshot.payload), values_of(parent));
  }
}

TEST(Snapshot, DistantViewsLeaveWhatLiesBetween) {
  const Array whole = bytes_on("delayed:0", pattern(1'000'000, 4));
  const std::array views{whole.index({Slice{.stop = 10}}), whole.index({Slice{.start = -10}}),
                         whole.index({Slice{.start = 100, .step = 400'000}})};
  const std::int64_t before = delayed_controls().transferred_bytes;
  detail::take_snapshot(views);
  EXPECT_EQ(delayed_controls().transferred_bytes - before, 23);
}

}  // namespace
}  // namespace devferry::testing
