target_sources(devferry PRIVATE hostcopy.cpp pages.cpp thread_pool.cpp)
