cmake_minimum_required(VERSION 3.22)
project(devferry_example LANGUAGES CXX)

find_package(devferry 0.1 REQUIRED)

add_executable(transpose transpose.cpp)
target_link_libraries(transpose PRIVATE devferry::devferry)

add_executable(resume resume.cpp)
target_link_libraries(resume PRIVATE devferry::devferry)

add_executable(records records.cpp)
target_link_libraries(records PRIVATE devferry::devferry)

add_executable(worker worker.cpp)
target_link_libraries(worker PRIVATE devferry::devferry)
