#include "devferry/dtype.hpp"

#include <gmock/gmock.h>

#include <string>
#include <vector>

#include "devferry/error.hpp"
#include "layout/standard_types.hpp"
#include "support/python_literal.hpp"

namespace devferry {
namespace {

using ::testing::ElementsAre;
using Kind = DType::Kind;
using Part = DType::Part;

DType big_endian_int16() { return DType::custom("int16", 2, {{0, 2, 2, true}}); }

/// What a reader makes of the values that a checkpoint stores for `dtype`.
DType reloaded(const DType& dtype) {
  return DType::custom(dtype.name(), dtype.itemsize(),
                       {dtype.parts().begin(), dtype.parts().end()});
}

TEST(DType, KnowsItsKind) {
  EXPECT_EQ(DType::of<bool>().kind(), Kind::Bool);
  EXPECT_EQ(DType::of<short>().kind(), Kind::Signed);
  EXPECT_EQ(DType::of<unsigned>().kind(), Kind::Unsigned);
  EXPECT_EQ(DType("bfloat16").kind(), Kind::Float);
  EXPECT_EQ(DType("complex64").kind(), Kind::Complex);
  EXPECT_THAT(DType("complex64").parts(), ElementsAre(Part{0, 8, 4}));
  EXPECT_EQ(big_endian_int16().kind(), Kind::Signed);
  EXPECT_EQ(DType::custom("datetime64[ns]", 8, {{0, 8, 8}}).kind(), Kind::Opaque);
}

TEST(DType, AStandardNameAloneMakesNoStandardType) {
  const DType impostor = DType::custom("int32", 8, {{0, 8, 8}});
  EXPECT_EQ(impostor.kind(), Kind::Opaque);
  EXPECT_EQ(detail::standard_type(impostor), nullptr);
  // In ml_dtypes this type takes a whole byte, but in files and DLPack it takes half of one.
  EXPECT_EQ(DType::find("float4_e2m1fn"), std::nullopt);
  EXPECT_EQ(DType::custom("float4_e2m1fn", 1, {{0, 1}}).kind(), Kind::Opaque);
}

TEST(DType, ARecordHasItsStoredNameAndParts) {
  const DType pixel = DType::record(
      {{"id", big_endian_int16(), 0}, {"rgb", DType::subarray(DType("uint8"), {3}), 2}}, 6);
  EXPECT_EQ(pixel.name(), "{'id': int16 at 0, 'rgb': uint8[3] at 2} in 6 bytes");
  EXPECT_THAT(pixel.parts(), ElementsAre(Part{0, 2, 2, true}, Part{2, 3, 1}));
  EXPECT_TRUE(pixel.has_padding());
  EXPECT_EQ(pixel.native().fields()[0].dtype, DType("int16"));
  EXPECT_TRUE(pixel.native().matches(pixel));
  EXPECT_NE(pixel.native(), pixel);
}

TEST(DType, AStoredNameGivesTheFieldsBack) {
  const DType date = DType::custom("datetime64[25us]", 8, {{0, 8, 8, true}});
  const DType inner = DType::record({{"x", big_endian_int16(), 0}, {"when", date, 2}}, 12);
  // The second field overlaps the first, and the last takes no room.
  const DType outer = DType::record({{"it's", DType::subarray(inner, {2, 2}), 0, "title"},
                                     {"over", DType("int16"), 12},
                                     {"none", DType::subarray(inner, {0}), 48}},
                                    48);
  const DType loaded = reloaded(outer);
  ASSERT_EQ(loaded.kind(), Kind::Record);
  ASSERT_EQ(loaded.fields().size(), 3);
  EXPECT_EQ(loaded, outer);
  const DType::Field& block = loaded.fields()[0];
  EXPECT_EQ(block.name, "it's");
  EXPECT_EQ(block.title, "title");
  EXPECT_THAT(block.dtype.shape(), ElementsAre(2, 2));
  EXPECT_EQ(block.dtype.base(), inner);
  EXPECT_EQ(block.dtype.base().fields()[1].dtype, date);
  EXPECT_EQ(loaded.fields()[1].dtype, DType("int16"));
  EXPECT_EQ(loaded.fields()[1].offset, 12);
}

TEST(DType, TitlesAndEscapesDoNotMakeAnotherType) {
  const DType plain = DType::record({{"é", DType("int8"), 0}}, 1);
  EXPECT_EQ(DType::record({{"é", DType("int8"), 0, "x"}}, 1), plain);
  const std::string escaped = R"({'\xe9': int8 at 0} in 1 bytes)";
  EXPECT_EQ(DType::custom(escaped, 1, {{0, 1}}), plain);
  EXPECT_EQ(DType::custom(escaped, 1, {{0, 1}}).name(), escaped);
  EXPECT_FALSE(DType::record({{"e", DType("int8"), 0}}, 1).matches(plain));
}

TEST(DType, ANameThatContradictsThePartsIsOpaque) {
  for (const char* name :
       {"{'a': int8 at 0} in 2 bytes", "{'a': int8 at 1} in 1 bytes",
        "{'a': int8 at 0} in 1 bytes!", "{'a': int8 at 0, 'a': int8[0] at 0} in 1 bytes",
        "{} in 1 bytes", "{'a': ", "int8[2]",
        "{'a': int8 at 0} in 1 bytes[4000000000][4000000000][4000000000]"}) {
    EXPECT_EQ(DType::custom(name, 1, {{0, 1}}).kind(), Kind::Opaque) << name;
  }
}

TEST(DType, AnEmptySubarrayOfAHugeTypeCostsNothing) {
  const DType byte = DType::record({{"d", DType("int8"), 0}}, 1);
  constexpr std::int64_t kHuge = std::int64_t{1} << 50;
  const DType huge = DType::record({{"c", DType::subarray(byte, {kHuge}), 0}}, kHuge);
  const DType outer = DType::record({{"a", byte, 0}, {"b", DType::subarray(huge, {0}), 0}}, 1);
  EXPECT_THAT(outer.parts(), ElementsAre(Part{0, 1}));
  EXPECT_EQ(reloaded(outer).fields().size(), 2);
}

TEST(DType, NestingHasALimit) {
  const auto nested = [](int depth) {
    std::string name;
    for (int i = 0; i < depth; ++i) name += "{'': ";
    name += "int8";
    for (int i = 0; i < depth; ++i) name += " at 0} in 1 bytes";
    return DType::custom(name, 1, {{0, 1}});
  };
  EXPECT_EQ(nested(500).kind(), Kind::Record);
  EXPECT_EQ(nested(100'000).kind(), Kind::Opaque);
}

TEST(DType, BadFieldsAreRefused) {
  const DType word("int32");
  EXPECT_THROW(DType::record({{"a", word, 1}}, 4), TypeError);
  EXPECT_THROW(DType::record({{"a", word, -1}}, 4), TypeError);
  EXPECT_THROW(DType::record({{"a", word, 0}, {"b", word, 4, "a"}}, 8), TypeError);
  EXPECT_THROW(DType::subarray(word, {-1}), TypeError);
  EXPECT_THROW(DType::subarray(word, {std::int64_t{1} << 62}), TypeError);
}

TEST(PythonLiteral, IsWhatReprGives) {
  for (const auto& [text, literal] :
       std::vector<std::pair<std::string, std::string>>{{"", "''"},
                                                        {"it's", R"("it's")"},
                                                        {R"(it's "x" \)", R"('it\'s "x" \\')"},
                                                        {"\n\r\t\x01\x7F", R"('\n\r\t\x01\x7f')"},
                                                        {"\u00A0\u00ADé€", R"('\xa0\xadé€')"},
                                                        {"\xED\xA0\x80", R"('\ud800')"}}) {
    EXPECT_EQ(detail::python_literal(text), literal);
    const std::string followed = literal + ": rest";
    std::string_view rest = followed;
    EXPECT_EQ(detail::take_python_literal(rest), text);
    EXPECT_EQ(rest, ": rest");
  }
  std::string_view wide = R"('\u20ac\U0001f600')";
  EXPECT_EQ(detail::take_python_literal(wide), "€😀");
  for (std::string_view bad : {"x", "'open", R"('\)", R"('\q')", R"('\x1')", R"('\U00110000')"}) {
    EXPECT_EQ(detail::take_python_literal(bad), std::nullopt) << bad;
  }
}

}  // namespace
}  // namespace devferry
