#pragma once

namespace pcaug {

// Lets a long vectorised routine ask whether to return early, without the headers behind the answer.
struct Interrupt {
  bool (*ask)(void*);
  void* workers;

  template <class Workers> static Interrupt of(Workers& workers) {
    return {[](void* held) { return static_cast<Workers*>(held)->stopping(); }, &workers};
  }
  __attribute__((always_inline)) bool operator()() const { return ask(workers); }
};

}  // namespace pcaug
