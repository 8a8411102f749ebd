#include "serial/format/tree_writer.hpp"

#include <stdexcept>

#include "serial/format/format.hpp"
#include "serial/format/json.hpp"
#include "serial/format/leaves.hpp"

namespace devferry::detail {
namespace {

using std::invalid_argument;

template <class Number>
std::string hex_of(const Number& number) {
  return to_hex({reinterpret_cast<const char*>(&number), sizeof number});
}

}  // namespace

void TreeWriter::put_tree(const Tree& tree, FunctionRef<void(const Tree&)> put_stored) {
  const auto put_item = [&](const Tree& item) {
    put_tree(item, put_stored);
    json_ += ',';
  };
  if (const auto* dict = tree.get_if<Tree::Dict>()) {
    json_ += R"({"dict":[)";
    for (const auto& [key, value] : *dict) {
      put_item(key);
      put_item(value);
    }
    close_with(json_, ']');
    json_ += '}';
  } else if (const Tree::List* items = items_of(tree)) {
    const bool is_tuple = tree.get_if<Tree::Tuple>() != nullptr;
    json_ += is_tuple ? R"({"tuple":[)" : "[";
    for (const Tree& item : *items) put_item(item);
    close_with(json_, ']');
    if (is_tuple) json_ += '}';
  } else if (is_stored_as_tensor(tree)) {
    put_stored(tree);
  } else {
    put_value(tree);
  }
}

void TreeWriter::put_values(std::string_view field, const Tree& tree) {
  put(json_, ",\"", field, "\":");
  put_tree(tree, [&](const Tree& /*leaf*/) { json_ += "null"; });
}

std::size_t TreeWriter::number_of(const DType& dtype) {
  for (auto [known, end] = numbers_.equal_range(dtype.name()); known != end; ++known) {
    if (dtypes_[known->second] == dtype) return known->second;
  }
  if (dtype.itemsize() == 0) fail<invalid_argument>("the type ", dtype.name(), " has no size");
  numbers_.emplace(dtype.name(), dtypes_.size());
  dtypes_.push_back(dtype);
  return dtypes_.size() - 1;
}

void TreeWriter::put_dtypes() {
  json_ += '[';
  for (const DType& dtype : dtypes_) {
    put_dtype(dtype);
    json_ += ',';
  }
  close_with(json_, ']');
}

void TreeWriter::put_value(const Tree& leaf) {
  if (const auto* text = leaf.get_if<std::string>()) {
    append_json_string(json_, *text);
  } else if (const auto* truth = leaf.get_if<bool>()) {
    json_ += *truth ? "true" : "false";
  } else if (const auto* integer = leaf.get_if<std::int64_t>()) {
    put(json_, *integer);
  } else if (const auto* real = leaf.get_if<double>()) {
    put(json_, R"({"float":")", hex_of(*real), "\"}");
  } else if (const auto* complex = leaf.get_if<std::complex<double>>()) {
    put(json_, R"({"complex":")", hex_of(*complex), "\"}");
  } else if (const auto* big = leaf.get_if<Tree::BigInteger>()) {
    if (!is_big_integer(big->hex)) {
      fail<invalid_argument>(in_quotes(big->hex), " is no hexadecimal integer outside 64 bits");
    }
    put(json_, R"({"int":")", big->hex, "\"}");
  } else if (const auto* scalar = leaf.get_if<Tree::Scalar>()) {
    if (std::ssize(scalar->bytes) != scalar->dtype.itemsize()) {
      fail<invalid_argument>("a scalar of type ", scalar->dtype.name(), " cannot have ",
                             scalar->bytes.size(), " bytes");
    }
    put(json_, R"({"scalar":[)", number_of(scalar->dtype), ",\"", to_hex(scalar->bytes), "\"]}");
  } else {
    json_ += "null";
  }
}

void TreeWriter::put_dtype(const DType& dtype) {
  if (standard_type(dtype) != nullptr && dtype.is_native()) {
    append_json_string(json_, dtype.name());
    return;
  }
  json_ += R"({"name":)";
  append_json_string(json_, dtype.name());
  if (const std::optional<int> precision = long_double_precision(dtype)) {
    put(json_, R"(,"long_double":)", *precision);
  }
  put(json_, R"(,"itemsize":)", dtype.itemsize(), R"(,"parts":[)");
  for (const DType::Part& part : dtype.parts()) {
    put(json_, '[', part.offset, ',', part.size, ',', part.word,
        part.swapped ? ",true]," : ",false],");
  }
  close_with(json_, ']');
  json_ += '}';
}

}  // namespace devferry::detail
