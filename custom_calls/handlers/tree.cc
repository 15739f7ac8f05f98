#include "algorithms/tree.h"

#include "algorithms/verify.h"
#include "handlers/requests.h"

namespace specjax {
namespace {

ffi::Error BuildTree(ffi::ThreadPool pool, Ints parents, Bools valid, Out<Ints> kept_parents,
                     Out<Bools> kept, Out<Ints> depths, Out<Ints> first_child,
                     Out<Ints> next_sibling, Out<Bools> visible) {
  const int64_t batch = extent(parents, 0), nodes = extent(parents, 1);
  SPECJAX_REQUIRE(1 <= nodes && nodes <= kMaxNodes);
  SPECJAX_REQUIRE(have_shape({batch, nodes}, parents, valid, *kept_parents, *kept, *depths,
                             *first_child, *next_sibling));
  SPECJAX_REQUIRE(have_shape({batch, nodes, nodes}, *visible));
  for_each_request(pool, batch, nodes * (8 + nodes / 16), [&](int64_t b) {
    const int64_t at = b * nodes;
    build_tree(nodes, parents.typed_data() + at, valid.typed_data() + at,
               {kept_parents->typed_data() + at, kept->typed_data() + at, depths->typed_data() + at,
                first_child->typed_data() + at, next_sibling->typed_data() + at,
                visible->typed_data() + at * nodes});
  });
  return ffi::Error::Success();
}

ffi::Error ParentsFromMask(ffi::ThreadPool pool, Bools visible, Out<Ints> parents) {
  const int64_t batch = extent(visible, 0), nodes = extent(visible, 1);
  SPECJAX_REQUIRE(have_shape({batch, nodes, nodes}, visible));
  SPECJAX_REQUIRE(have_shape({batch, nodes}, *parents));
  for_each_request(pool, batch, nodes * nodes / 4, [&](int64_t b) {
    for (int64_t node = 0, at = b * nodes; node < nodes; ++node, ++at) {
      parents->typed_data()[at] = last_seen(visible.typed_data() + at * nodes, node);
    }
  });
  return ffi::Error::Success();
}

ffi::Error VerifyGreedy(ffi::ThreadPool pool, Ints tokens, Ints parents, Ints target_tokens,
                        Bools valid, Bools forced, Out<Ints> emitted, Out<Ints> count,
                        Out<Ints> path) {
  const int64_t batch = extent(tokens, 0), nodes = extent(tokens, 1), width = extent(*path, 1);
  SPECJAX_REQUIRE(1 <= nodes && nodes <= kMaxNodes && width <= kMaxNodes);
  SPECJAX_REQUIRE(have_shape({batch, nodes}, tokens, parents, target_tokens, valid, forced));
  SPECJAX_REQUIRE(have_shape({batch, width}, *emitted, *path) && have_shape({batch}, *count));
  for_each_request(pool, batch, 2 * nodes, [&](int64_t b) {
    const int64_t at = b * nodes;
    const ScoredTree tree{static_cast<int>(nodes),   tokens.typed_data() + at,
                          parents.typed_data() + at, target_tokens.typed_data() + at,
                          valid.typed_data() + at,   forced.typed_data() + at};
    count->typed_data()[b] = verify_greedy(tree, width, emitted->typed_data() + b * width,
                                           path->typed_data() + b * width);
  });
  return ffi::Error::Success();
}

ffi::Error Truncate(ffi::ThreadPool pool, Ints tokens, Ints count, Ints path, Ints budget, Ints eos,
                    Out<Ints> kept_tokens, Out<Ints> kept_count, Out<Ints> kept_path,
                    Out<Bools> hit_eos) {
  const int64_t batch = extent(tokens, 0), width = extent(tokens, 1);
  SPECJAX_REQUIRE(have_shape({batch, width}, tokens, path, *kept_tokens, *kept_path));
  SPECJAX_REQUIRE(have_shape({batch}, count, budget, *kept_count, *hit_eos));
  for_each_request(pool, batch, width, [&](int64_t b) {
    const int64_t at = b * width;
    const int64_t allowed = std::min(count.typed_data()[b], budget.typed_data()[b]);
    const Cut cut = cut_after_eos(tokens.typed_data() + at, std::clamp<int64_t>(allowed, 0, width),
                                  eos.typed_data(), eos.element_count());
    for (int64_t j = 0; j < width; ++j) {
      kept_tokens->typed_data()[at + j] = j < cut.count ? tokens.typed_data()[at + j] : -1;
      kept_path->typed_data()[at + j] = j < cut.count ? path.typed_data()[at + j] : -1;
    }
    kept_count->typed_data()[b] = cut.count;
    hit_eos->typed_data()[b] = cut.hit_eos;
  });
  return ffi::Error::Success();
}

}  // namespace

SPECJAX_HANDLER(build_tree, BuildTree,
                threaded().Arg<Ints>().Arg<Bools>()
                    .Ret<Ints>().Ret<Bools>().Ret<Ints>().Ret<Ints>().Ret<Ints>().Ret<Bools>());

SPECJAX_HANDLER(parents_from_mask, ParentsFromMask,
                threaded().Arg<Bools>().Ret<Ints>());

SPECJAX_HANDLER(verify_greedy, VerifyGreedy,
                threaded().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Bools>().Arg<Bools>()
                    .Ret<Ints>().Ret<Ints>().Ret<Ints>());

SPECJAX_HANDLER(truncate, Truncate,
                threaded().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                    .Ret<Ints>().Ret<Ints>().Ret<Ints>().Ret<Bools>());

}  // namespace specjax
