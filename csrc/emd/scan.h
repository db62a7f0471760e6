// The CPU auction's inner loop: a bidder looks at the blocks of objects that could hold its choice.
#pragma once

#include <stdint.h>

#include "emd/blocks.h"

namespace pcaug::emd {

constexpr int kWidestVector = 16;

// Coordinates are halved for the Euclidean cost: see twice_root_plus.
struct Market {
  const float* bidders;  // xyz, interleaved
  const float *x, *y, *z;
  const int32_t* price;
  const int32_t* tilt;  // per object, the term that its block's slope adds to the floor
  BlockTable* table;
  int blocks, block_size;
  const int32_t* costs = nullptr;  // [bidders, objects], which sweeps use if it is there
};

struct Choice {
  int bidder;
  int object;     // going in, any object that the bidder likes; coming out, its choice
  int32_t cost;   // value is cost plus price
  int32_t rival;  // the lowest value of any other object
};

// Makes up to kTogether choices, skipping blocks by their bounds. Returns how many it did not skip.
constexpr int kTogether = 8;
using Search = int(const Market& market, Choice* choices, int count);

// Makes choices by looking at every object, which is faster where bounds would skip little.
constexpr int kSweepStep = 64;     // objects are padded to a multiple of this
constexpr int kSweptTogether = 4;  // bidders that share one pass
using Sweep = void(const Market& market, Choice* choices, int count);

using Tabulate = void(const Market& market, int bidders, int32_t* costs);

// Lifts the floors of these blocks as far as their prices allow.
using Lift = void(const Market& market, const int* blocks, int count);

// One step of Dijkstra's search: offers every object a path through `bidder`, who holds the object
// `via`, and returns the nearest. A path's length is `offset` plus the bidder's value for it.
using Relax = int(const Market& market, int bidder, int via, int32_t offset, int32_t* length,
                  int* previous);

struct Scans {
  Search* search;
  Sweep* sweep;
  Tabulate* tabulate;
  Lift* lift;
  Relax* relax;
};

}  // namespace pcaug::emd
