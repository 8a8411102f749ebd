#pragma once

#include "devferry/store.hpp"

namespace devferry::detail {

/// This machine's file system. It has no state, so all threads share it.
Store& local_store();

/// The same, for replacing the model in a folder. New files get the owner and mode of
/// `predecessor`, if that exists. A symbolic link is itself replaced, because its target belongs to
/// another folder, as in Hugging Face's cache.
std::unique_ptr<Store> local_folder_store(const std::filesystem::path& predecessor);

/// Creates a local folder and any that lead to it, so that they survive a power failure.
void make_folders(const std::filesystem::path& folder);

}  // namespace devferry::detail
