#include "support/machine_limits.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

#include "threads/thread_pool.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUnified =
    "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
    "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

class CpuQuota : public ::testing::Test {
 protected:
  ~CpuQuota() override { fs::remove_all(root); }

  void write(const fs::path& name, const std::string& text) const {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }

  void join(const std::string& groups, const std::string& mounts) const {
    write("proc/self/cgroup", groups);
    write("proc/self/mountinfo", mounts);
  }

  const fs::path root = fs::temp_directory_path() / ("devferry-root-" + std::to_string(getpid()));
};

using SpareMemory = CpuQuota;

TEST_F(SpareMemory, IsTheLeastOfTheMachinesAndEachGroupsPlusSwap) {
  EXPECT_EQ(spare_memory(root), std::nullopt);
  write("proc/meminfo", "MemFree: 1 kB\nMemAvailable:     100 kB\nSwapFree:  2 kB\n");
  EXPECT_EQ(spare_memory(root), 102 * 1024);

  join("0::/job/step\n", kUnified);
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/step/memory.current", "7000\n");
  EXPECT_EQ(spare_memory(root), 102 * 1024);
  write("sys/fs/cgroup/job/memory.max", "10000\n");
  write("sys/fs/cgroup/job/memory.current", "9000\n");
  write("sys/fs/cgroup/job/memory.stat", "shmem 4000\ninactive_file 300\nactive_file 20\n");
  EXPECT_EQ(spare_memory(root), 1000 + 320 + 2048);
  write("sys/fs/cgroup/job/memory.swap.max", "0\n");
  EXPECT_EQ(spare_memory(root), 1000 + 320);
}

TEST_F(SpareMemory, ReadsVersionOne) {
  write("proc/meminfo", "MemAvailable: 100 kB\nSwapFree: 2 kB\n");
  join("4:memory:/\n", "31 22 0:27 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "10000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "9000\n");
  write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 300\n");
  EXPECT_EQ(spare_memory(root), 1300 + 2048);
  write("sys/fs/cgroup/memory/memory.memsw.limit_in_bytes", "10500\n");
  write("sys/fs/cgroup/memory/memory.memsw.usage_in_bytes", "9100\n");
  EXPECT_EQ(spare_memory(root), 1300 + 400);
}

TEST_F(CpuQuota, RoundsUp) {
  join("0::/\n", kUnified);
  for (const auto& [text, cpus] : {std::pair{"1000 100000\n", 1},
                                   {"100000 100000\n", 1},
                                   {"100001 100000\n", 2},
                                   {"125000 50000\n", 3}}) {
    write("sys/fs/cgroup/cpu.max", text);
    EXPECT_EQ(cpu_quota(root), cpus) << text;
  }
}

TEST_F(CpuQuota, IsAbsentUnlessItCanBeRead) {
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  join("0::/\n", kUnified);
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  for (const char* text : {"max 100000\n", "", "5", "5 0", "0 5", "99999999999999999999 1"}) {
    write("sys/fs/cgroup/cpu.max", text);
    EXPECT_EQ(cpu_quota(root), std::nullopt) << text;
  }
  write("sys/fs/cgroup/cpu.max", "1 1");
  join("0\n::\n", kUnified);
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  join("0::/\n", "\n- cgroup2 a b\n1 2 3 / /sys/fs/cgroup rw - cgroup2\n");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
}

TEST_F(CpuQuota, IsTheLeastAmongTheAncestors) {
  join("0::/pods/a:b/task\n", kUnified);
  write("sys/fs/cgroup/pods/other/cpu.max", "100000 100000\n");
  write("sys/fs/cgroup/pods/a:b/task/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/pods/a:b/cpu.max", "800000 100000\n");
  EXPECT_EQ(cpu_quota(root), 8);
  write("sys/fs/cgroup/pods/cpu.max", "400000 100000\n");
  EXPECT_EQ(cpu_quota(root), 4);
  write("sys/fs/cgroup/pods/a:b/task/cpu.max", "200000 100000\n");
  EXPECT_EQ(cpu_quota(root), 2);
}

TEST_F(CpuQuota, OfVersionOneInAContainerThatSeesOnlyItsOwnGroup) {
  join("5:cpuset:/else\n4:cpu,cpuacct:/docker/abc/job\n0::/\n",
       "1 0 0:1 / /unified rw - cgroup2 cgroup2 rw\n"
       "2 0 0:2 / /cpuset rw - cgroup cgroup rw,cpuset\n"
       "3 0 0:3 /docker/abc /my\\040cpu ro master:7 - cgroup cgroup rw,cpu,cpuacct\n");
  for (const fs::path group : {"cpuset", "my cpu", "my cpu/job"}) {
    write(group / "cpu.cfs_period_us", "100000\n");
    write(group / "cpu.cfs_quota_us", group == "cpuset" ? "1000\n" : "-1\n");
  }
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("my cpu/cpu.cfs_quota_us", "250000\n");
  EXPECT_EQ(cpu_quota(root), 3);
  write("my cpu/job/cpu.cfs_quota_us", "150000\n");
  EXPECT_EQ(cpu_quota(root), 2);
}

TEST_F(CpuQuota, OfAGroupThatTheProcessIsNotInDoesNotCount) {
  write("sys/fs/cgroup/cpu.max", "100000 100000\n");
  join("0::/../outside\n", kUnified);
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  join("0::/jobs\n", "1 0 0:1 /job /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
}

TEST_F(CpuQuota, LimitsTheThreadsUnlessTheirCountIsGiven) {
  const int cpus = choose_thread_count(nullptr, root);
  join("0::/\n", kUnified);
  write("sys/fs/cgroup/cpu.max", "50000 100000\n");
  EXPECT_EQ(choose_thread_count(nullptr, root), 1);
  EXPECT_EQ(choose_thread_count("7", root), 7);
  write("sys/fs/cgroup/cpu.max", "9223372036854775807 1\n");
  EXPECT_EQ(choose_thread_count(nullptr, root), cpus);
}

}  // namespace
}  // namespace devferry::detail
