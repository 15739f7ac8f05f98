#include "algorithms/sglang.h"

#include <vector>

#include "algorithms/tree.h"
#include "handlers/requests.h"

namespace specjax {
namespace {

using Words = ffi::Buffer<ffi::U32>;

// The four results that describe a batch of trees.
struct IndexBuffers {
  const Ints &positions, &flat_index, &first_child, &next_sibling;

  bool hold(int64_t batch, int64_t nodes) const {
    return have_shape({batch * nodes}, positions) &&
           have_shape({batch, nodes}, flat_index, first_child, next_sibling);
  }
  sglang::TreeIndices from(int64_t at) const {
    return {positions.typed_data() + at, flat_index.typed_data() + at,
            first_child.typed_data() + at, next_sibling.typed_data() + at};
  }
};

bool holds_blocks(const Bools& mask) {
  const int64_t nodes = extent(mask, 1);
  return 1 <= nodes && nodes <= kMaxNodes && have_shape({extent(mask, 0), nodes, nodes}, mask);
}

ffi::Error Best(ffi::ThreadPool pool, Floats scores, Out<Ints> columns) {
  const int64_t batch = extent(scores, 0), size = extent(scores, 1), count = extent(*columns, 1);
  SPECJAX_REQUIRE(have_shape({batch, size}, scores) && have_shape({batch, count}, *columns));
  SPECJAX_REQUIRE(count <= size);
  for_each_request(pool, batch, 8 * size, [&](int64_t b) {
    sglang::best_columns(scores.typed_data() + b * size, size, count,
                         columns->typed_data() + b * count);
  });
  return ffi::Error::Success();
}

ffi::Error LinkNodes(ffi::ThreadPool pool, Ints parent_list, Ints selected, Ints lengths,
                     Out<Bools> mask, Out<Ints> positions, Out<Ints> flat_index,
                     Out<Ints> first_child, Out<Ints> next_sibling, int32_t topk, int32_t depth) {
  const int64_t batch = extent(*mask, 0), nodes = extent(*mask, 1), width = extent(parent_list, 1);
  const IndexBuffers trees{*positions, *flat_index, *first_child, *next_sibling};
  SPECJAX_REQUIRE(holds_blocks(*mask) && trees.hold(batch, nodes));
  SPECJAX_REQUIRE(1 <= topk && topk <= kMaxNodes && 1 <= depth && depth < kMaxNodes);
  SPECJAX_REQUIRE(have_shape({batch, depth == 1 ? width : topk * (depth - 1) + 1}, parent_list));
  SPECJAX_REQUIRE(have_shape({batch, nodes - 1}, selected) && have_shape({batch}, lengths));
  for_each_request(pool, batch, nodes * (8 + nodes / 16), [&](int64_t b) {
    const int64_t at = b * nodes;
    const sglang::Selection selection{static_cast<int>(nodes), topk, depth,
                                      parent_list.typed_data() + b * width,
                                      selected.typed_data() + b * (nodes - 1)};
    sglang::build_tree(selection, lengths.typed_data()[b], at, mask->typed_data() + at * nodes,
                       trees.from(at));
  });
  return ffi::Error::Success();
}

ffi::Error Reconstruct(ffi::ThreadPool pool, Bools mask, Ints lengths, Out<Ints> positions,
                       Out<Ints> flat_index, Out<Ints> first_child, Out<Ints> next_sibling) {
  const int64_t batch = extent(mask, 0), nodes = extent(mask, 1);
  const IndexBuffers trees{*positions, *flat_index, *first_child, *next_sibling};
  SPECJAX_REQUIRE(holds_blocks(mask) && trees.hold(batch, nodes) && have_shape({batch}, lengths));
  for_each_request(pool, batch, nodes * nodes, [&](int64_t b) {
    const int64_t at = b * nodes;
    sglang::reconstruct_tree(nodes, mask.typed_data() + at * nodes, lengths.typed_data()[b], at,
                             trees.from(at));
  });
  return ffi::Error::Success();
}

ffi::Error SpreadMask(ffi::ThreadPool pool, Bools mask, Ints lengths, Out<Bools> spread) {
  const int64_t batch = extent(mask, 0), nodes = extent(mask, 1), size = spread->element_count();
  SPECJAX_REQUIRE(holds_blocks(mask) && have_shape({batch}, lengths));
  const auto prefix = [&](int64_t b) { return std::max<int64_t>(lengths.typed_data()[b], 0); };
  std::vector<int64_t> bounds(batch + 1);
  for (int64_t b = 0; b < batch; ++b) {
    bounds[b + 1] = std::min(bounds[b] + nodes * (prefix(b) + nodes), size);
  }
  for_each_request(pool, batch, size / (16 * batch + 1), [&](int64_t b) {
    sglang::spread_mask(nodes, mask.typed_data() + b * nodes * nodes, prefix(b),
                        bounds[b + 1] - bounds[b], spread->typed_data() + bounds[b]);
  });
  std::fill(spread->typed_data() + bounds[batch], spread->typed_data() + size, true);
  return ffi::Error::Success();
}

ffi::Error PackMask(ffi::ThreadPool pool, Bools mask, Out<Words> words) {
  const int64_t batch = extent(mask, 0), nodes = extent(mask, 1), width = (nodes + 31) / 32;
  SPECJAX_REQUIRE(holds_blocks(mask) && have_shape({batch, nodes, width}, *words));
  for_each_request(pool, batch, nodes * nodes, [&](int64_t b) {
    sglang::pack_mask(nodes, mask.typed_data() + b * nodes * nodes,
                      words->typed_data() + b * nodes * width);
  });
  return ffi::Error::Success();
}

ffi::Error Verify(ffi::ThreadPool pool, Ints candidates, Ints flat_index, Ints first_child,
                  Ints next_sibling, Ints target, Out<Ints> predicts, Out<Ints> path,
                  Out<Ints> drafts) {
  const int64_t batch = extent(target, 0), nodes = extent(target, 1), width = extent(*path, 1);
  SPECJAX_REQUIRE(1 <= nodes && nodes <= kMaxNodes && width <= kMaxNodes);
  SPECJAX_REQUIRE(
      have_shape({batch, nodes}, candidates, flat_index, first_child, next_sibling, target));
  SPECJAX_REQUIRE(have_shape({batch * nodes}, *predicts) && have_shape({batch, width}, *path) &&
                  have_shape({batch}, *drafts));
  for_each_request(pool, batch, 8 * width, [&](int64_t b) {
    const int64_t at = b * nodes;
    const sglang::LinkedTree tree{static_cast<int>(nodes), candidates.typed_data() + at,
                                  flat_index.typed_data() + at, first_child.typed_data() + at,
                                  next_sibling.typed_data() + at};
    drafts->typed_data()[b] = sglang::verify_tree(tree, target.typed_data(), batch * nodes, width,
                                                  path->typed_data() + b * width) - 1;
  });
  // Not in the loop above: a flat index may lie in another request's part of `predicts`.
  std::fill_n(predicts->typed_data(), batch * nodes, -1);
  for (int64_t at = 0; at < batch * width; ++at) {
    const int32_t flat = path->typed_data()[at];
    if (flat >= 0) predicts->typed_data()[flat] = target.typed_data()[flat];
  }
  return ffi::Error::Success();
}

}  // namespace

SPECJAX_HANDLER(sglang_best, Best, threaded().Arg<Floats>().Ret<Ints>());
SPECJAX_HANDLER(sglang_build_tree, LinkNodes,
                threaded().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                    .Ret<Bools>().Ret<Ints>().Ret<Ints>().Ret<Ints>().Ret<Ints>()
                    .Attr<int32_t>("topk").Attr<int32_t>("depth"));
SPECJAX_HANDLER(sglang_reconstruct, Reconstruct,
                threaded().Arg<Bools>().Arg<Ints>()
                    .Ret<Ints>().Ret<Ints>().Ret<Ints>().Ret<Ints>());
SPECJAX_HANDLER(sglang_spread_mask, SpreadMask, threaded().Arg<Bools>().Arg<Ints>().Ret<Bools>());
SPECJAX_HANDLER(sglang_pack_mask, PackMask, threaded().Arg<Bools>().Ret<Words>());
SPECJAX_HANDLER(sglang_verify, Verify,
                threaded().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                    .Ret<Ints>().Ret<Ints>().Ret<Ints>());

}  // namespace specjax
