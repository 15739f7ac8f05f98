// Greedy decoding through llama.cpp's C API, on token ids, with its own lookup drafters.
//
// llama.cpp's programs take text, sample through a general chain and print as they go; its Python
// binding copies every row of logits. This does none of that, so only llama.cpp itself is timed.
//
// Usage: driver MODEL.gguf THREADS CONTEXT FLASH_ATTENTION MMAP
//        driver quantize FROM.gguf TO.gguf LLAMA_FTYPE
// Each line of standard input is a command, and is answered with one line of numbers.
//
//   prefill FILE PROMPT                                 -> seconds, first token
//   decode FILE LOOKUP NGRAM DRAFTS BUDGET EOS TEXT     -> seconds, rounds, tokens...
//   logits FILE PROMPT                                  -> vocabulary size
//   cpu                                                 -> CPU seconds used so far
//
// PROMPT, EOS and TEXT are a count, then ids. `prefill` saves the KV cache to FILE and `decode`
// starts from it; TEXT is the prompt and the first token. `logits` writes every position's to FILE.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <iostream>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ggml-cpu.h"
#include "llama.h"
#include "ngram-cache.h"
#include "ngram-map.h"

namespace {

using Tokens = std::vector<llama_token>;
using Clock = std::chrono::steady_clock;

void require(bool condition, const char* action) {
  if (condition) return;
  std::cerr << "llama.cpp failed to " << action << "\n";
  std::exit(1);
}

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

Tokens read_tokens() {
  size_t count = 0;
  std::cin >> count;
  Tokens tokens(count);
  for (llama_token& token : tokens) std::cin >> token;
  return tokens;
}

// "cache" is the drafter of llama-lookup, "simple" the server's ngram-simple, "none" drafts nothing.
class Drafter {
 public:
  Drafter(std::string kind, int ngram, int drafts)
      : kind_(std::move(kind)), ngram_(ngram), drafts_(drafts) {}

  // The last token of `text`, then the drafts that follow it.
  Tokens propose(Tokens& text, common_ngram_cache& earlier_requests) {
    Tokens chain = {text.back()};
    if (kind_ == "cache") {
      common_ngram_cache_update(seen, LLAMA_NGRAM_MIN, LLAMA_NGRAM_MAX, text, text.size() - known_,
                                false);
      known_ = text.size();
      common_ngram_cache no_corpus;
      common_ngram_cache_draft(text, chain, drafts_, LLAMA_NGRAM_MIN, LLAMA_NGRAM_MAX, seen,
                               earlier_requests, no_corpus);
    } else if (kind_ == "simple") {
      // It drafts nothing when asked for fewer tokens than it matches.
      const common_ngram_simple_config config = {uint16_t(ngram_),
                                                 uint16_t(std::max(ngram_, drafts_))};
      const Tokens found =
          common_ngram_simple_draft(config, Tokens(text.begin(), text.end() - 1), text.back());
      chain.insert(chain.end(), found.begin(), found.end());
      chain.resize(std::min<size_t>(chain.size(), 1 + drafts_));
    }
    return chain;
  }

  common_ngram_cache seen;

 private:
  std::string kind_;
  int ngram_, drafts_;
  size_t known_ = 0;
};

class Driver {
 public:
  explicit Driver(llama_context* context)
      : context_(context),
        batch_(llama_batch_ext_init(context)),
        vocabulary_(llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)))) {
    forward(Tokens{0, 0}, 0, true);  // Touches every weight and starts the threads.
  }

  void prefill() {
    std::string file;
    std::cin >> file;
    const Tokens prompt = read_tokens();
    const auto start = Clock::now();
    forward(prompt, 0, false);
    const llama_token first = best(-1);
    const double seconds = seconds_since(start);
    require(llama_state_seq_save_file(context_, file.c_str(), 0, prompt.data(), prompt.size()),
            "save the prompt's cache");
    std::cout << seconds << " " << first << std::endl;
  }

  void decode() {
    std::string file, kind;
    int ngram, drafts;
    size_t budget;
    std::cin >> file >> kind >> ngram >> drafts >> budget;
    const Tokens eos = read_tokens();
    Tokens text = read_tokens();
    const size_t prompt_length = text.size() - 1;
    restore(file, prompt_length);

    const auto finished = [&] {
      return text.size() - prompt_length >= budget || std::ranges::count(eos, text.back());
    };
    Drafter drafter(kind, ngram, drafts);
    common_ngram_cache& memory = memories_[drafts];
    int rounds = 0;
    const auto start = Clock::now();
    for (; !finished(); ++rounds) {
      const Tokens chain = drafter.propose(text, memory);
      forward(chain, text.size() - 1, true);
      size_t row = 0;
      do {
        text.push_back(best(row++));
      } while (!finished() && row < chain.size() && chain[row] == text.back());
    }
    std::cout << seconds_since(start) << " " << rounds;
    for (size_t i = prompt_length; i < text.size(); ++i) std::cout << " " << text[i];
    common_ngram_cache_merge(memory, drafter.seen);
    std::cout << std::endl;
  }

  void write_logits() {
    std::string file;
    std::cin >> file;
    const Tokens text = read_tokens();
    forward(text, 0, true);
    std::ofstream out(file, std::ios::binary);
    for (size_t i = 0; i < text.size(); ++i) {
      out.write(reinterpret_cast<const char*>(llama_get_logits_ith(context_, i)),
                vocabulary_ * sizeof(float));
    }
    require(out.flush().good(), "write the logits");
    std::cout << vocabulary_ << std::endl;
  }

 private:
  // Runs `tokens` from position `start`, dropping whatever the cache held from there on.
  void forward(std::span<const llama_token> tokens, llama_pos start, bool all_logits) {
    llama_memory_seq_rm(llama_get_memory(context_), 0, start, -1);
    llama_batch_ext_clear(batch_);
    for (size_t i = 0; i < tokens.size(); ++i) {
      const llama_pos position = start + i;
      require(llama_batch_ext_add_token(batch_, 0, tokens[i]) >= 0, "add a token");
      llama_batch_ext_set_pos(batch_, i, &position);
      llama_batch_ext_set_output_logits(batch_, i, all_logits || i + 1 == tokens.size());
    }
    require(llama_process(context_, LLAMA_PROCESS_TYPE_DECODE, batch_) == 0, "run a pass");
  }

  llama_token best(int row) const {
    const float* logits = llama_get_logits_ith(context_, row);
    return std::max_element(logits, logits + vocabulary_) - logits;
  }

  void restore(const std::string& file, size_t length) {
    Tokens saved(length);
    size_t count = 0;
    llama_memory_clear(llama_get_memory(context_), false);
    require(llama_state_seq_load_file(context_, file.c_str(), 0, saved.data(), length, &count) &&
                count == length,
            "load the prompt's cache");
  }

  llama_context* context_;
  llama_batch_ext* batch_;
  int vocabulary_;
  // llama-lookup's dynamic cache, carried from prompt to prompt as Recycle's tables are. There is
  // one for each draft length, so that in a sweep no setting learns a prompt from another.
  std::map<int, common_ngram_cache> memories_;
};

}  // namespace

int main(int argc, char** argv) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
      },
      nullptr);
  llama_backend_init();
  if (argc == 5 && std::string(argv[1]) == "quantize") {
    llama_model_quantize_params wanted = llama_model_quantize_default_params();
    wanted.ftype = llama_ftype(std::atoi(argv[4]));
    return llama_model_quantize(argv[2], argv[3], &wanted);
  }
  require(argc == 6, "start: expected MODEL THREADS CONTEXT FLASH_ATTENTION MMAP");

  llama_model_params loading = llama_model_default_params();
  loading.load_mode = std::atoi(argv[5]) ? LLAMA_LOAD_MODE_MMAP : LLAMA_LOAD_MODE_NONE;
  llama_model* model = llama_model_load_from_file(argv[1], loading);
  require(model, "load the model");

  llama_context_params options = llama_context_default_params();
  options.n_threads = options.n_threads_batch = std::atoi(argv[2]);
  options.n_ctx = options.n_batch = std::atoi(argv[3]);
  options.flash_attn_type =
      std::atoi(argv[4]) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, options);
  require(context, "make a context");
  // As llama.cpp's own programs do; otherwise every pass sets up a pool.
  ggml_threadpool_params pool = ggml_threadpool_params_default(options.n_threads);
  llama_attach_threadpool(context, ggml_threadpool_new(&pool), nullptr);

  Driver driver(context);
  for (std::string command; std::cin >> command;) {
    if (command == "prefill") {
      driver.prefill();
    } else if (command == "decode") {
      driver.decode();
    } else if (command == "logits") {
      driver.write_logits();
    } else {
      require(command == "cpu", "understand a command");
      std::cout << std::to_string(double(std::clock()) / CLOCKS_PER_SEC) << std::endl;
    }
  }
}
