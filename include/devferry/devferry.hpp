#pragma once

#include "devferry/array.hpp"
#include "devferry/buffer.hpp"
#include "devferry/copy.hpp"
#include "devferry/device.hpp"
#include "devferry/dtype.hpp"
#include "devferry/error.hpp"
#include "devferry/kernel.hpp"
#include "devferry/layout.hpp"
#include "devferry/placement.hpp"
#include "devferry/pool.hpp"
#include "devferry/queue.hpp"
