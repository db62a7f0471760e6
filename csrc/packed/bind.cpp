// CPU kernels for packed batches. lightning_pcaug.ops.packed documents each, and has its torch form.
#include <numeric>

#include "packed/binding.h"
#include "packed/cells.h"
#include "packed/selection.h"

namespace pcaug::packed {
namespace {

void bind_values(nb::module_& m) {
  m.def("summarise", [](Rows values, Offsets offsets, Array<> statistics, int threads) {
    const Batch batch(offsets, values.shape(0));
    dispatch_dtype(values, [&](auto type, const auto& routines) {
      using T = decltype(type);
      T *in = get_data<T>(values, 3 * batch.rows), *out = get_data<T>(statistics, 9 * batch.clouds);
      batch.for_each_cloud(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        routines.summarise(in + 3 * begin, rows, out + 9 * cloud);
      });
    });
  });

  // Rows hold one or three values. `scales` and `shifts` are [B, width], [B, 1] or empty.
  m.def("scale_and_shift", [](Rows values, Offsets offsets, Array<> scales, Array<> shifts, double low, double high,
                              Array<> result, int threads) {
    const Batch batch(offsets, values.shape(0));
    const int64_t width = values.shape(1);
    const auto get_width = [&](const Array<>& array) { return int64_t(array.size()) == batch.clouds ? 1 : width; };
    const int64_t scale_width = get_width(scales), shift_width = get_width(shifts);
    dispatch_dtype(values, [&](auto type, const auto& routines) {
      using T = decltype(type);
      T *in = get_data<T>(values, width * batch.rows), *out = get_output_data<T>(result, width * batch.rows);
      const T* scale = scales.size() ? get_data<T>(scales, scale_width * batch.clouds) : nullptr;
      const T* shift = shifts.size() ? get_data<T>(shifts, shift_width * batch.clouds) : nullptr;
      batch.for_each_chunk(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        Adjustment<T> adjustment;
        for (int c = 0; c < 3; ++c) {
          if (scale) adjustment.scale[c] = scale[scale_width * cloud + c % scale_width];
          if (shift) adjustment.shift[c] = shift[shift_width * cloud + c % shift_width];
        }
        adjustment.low = low, adjustment.high = high;
        routines.adjust(in + width * begin, out + width * begin, width * rows, adjustment);
      });
    });
  });

  m.def("add_noise", [](Rows values, Offsets offsets, nb::list sigma_list, float clip, double low, double high,
                        uint64_t seed, Array<> result, int threads) {
    const Batch batch(offsets, values.shape(0));
    const int64_t width = values.shape(1);
    std::vector<float> sigmas;
    for (const nb::handle sigma : sigma_list) sigmas.push_back(nb::cast<float>(sigma));
    if (int64_t(sigmas.size()) != batch.clouds) throw std::invalid_argument("sigma must have one value per cloud");
    dispatch_dtype(values, [&](auto type, const auto& routines) {
      using T = decltype(type);
      T *in = get_data<T>(values, width * batch.rows), *out = get_output_data<T>(result, width * batch.rows);
      batch.for_each_chunk(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        Adjustment<T> adjustment;
        adjustment.sigma = sigmas[cloud], adjustment.clip = clip, adjustment.low = low, adjustment.high = high;
        adjustment.seed = hash64(hash64(seed, cloud), begin - batch.offsets[cloud]);
        routines.adjust(in + width * begin, out + width * begin, width * rows, adjustment);
      });
    });
  });

  m.def("zero_rows", [](Rows values, Array<> mask, Array<> result, int threads) {
    const int64_t rows = values.shape(0), width = values.shape(1);
    const uint8_t* is_zeroed = get_mask_data(mask, rows);
    dispatch_dtype(values, [&](auto type, const auto&) {
      using T = decltype(type);
      T *in = get_data<T>(values, width * rows), *out = get_output_data<T>(result, width * rows);
      const auto zero = width == 3 ? zero_rows<3, T> : zero_rows<0, T>;
      run_ranges(threads, rows, divide_up(rows, Batch::kChunkRows), [&](int64_t, int64_t begin, int64_t end) {
        zero(in + width * begin, is_zeroed + begin, out + width * begin, end - begin, width);
      });
    });
  });

  m.def("shift_hue", [](Rows colours, Offsets offsets, Array<> hue_shifts, Array<> saturation_scales, Array<> result,
                        int threads) {
    const Batch batch(offsets, colours.shape(0));
    dispatch_dtype(colours, [&](auto type, const auto& routines) {
      using T = decltype(type);
      T *in = get_data<T>(colours, 3 * batch.rows), *out = get_output_data<T>(result, 3 * batch.rows);
      const T *hue = get_data<T>(hue_shifts, batch.clouds), *saturation = get_data<T>(saturation_scales, batch.clouds);
      batch.for_each_chunk(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        routines.shift_hue(in + 3 * begin, out + 3 * begin, rows, hue[cloud], saturation[cloud]);
      });
    });
  });
}

// `displace` indexes a lattice by its shape: in int32, and along each axis in float32.
void validate_lattices(const int64_t* shapes, int64_t cloud_count, const Batch& nodes) {
  bool is_valid = nodes.clouds == cloud_count && nodes.rows <= 1 << 26;
  for (int64_t cloud = 0; is_valid && cloud < cloud_count; ++cloud) {
    const int64_t* shape = shapes + 3 * cloud;
    is_valid = *std::min_element(shape, shape + 3) >= 2 &&
               double(shape[0]) * shape[1] * shape[2] == nodes.offsets[cloud + 1] - nodes.offsets[cloud];
  }
  if (!is_valid)
    throw std::invalid_argument("each cloud needs a lattice whose shape is at least 2 x 2 x 2 and matches node_offsets, "
                                "with at most 2^26 nodes in total");
}

void bind_geometry(nb::module_& m) {
  m.def("apply_affine", [](Rows xyz, Offsets offsets, Array<> matrices, Array<> translations, Array<> result, int threads) {
    const Batch batch(offsets, xyz.shape(0));
    dispatch_dtype(xyz, [&](auto type, const auto& routines) {
      using T = decltype(type);
      T *in = get_data<T>(xyz, 3 * batch.rows), *out = get_output_data<T>(result, 3 * batch.rows);
      const T *matrix = get_data<T>(matrices, 9 * batch.clouds), zero[3] = {};
      const T* translation = translations.size() ? get_data<T>(translations, 3 * batch.clouds) : nullptr;
      batch.for_each_chunk(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        routines.apply_affine(in + 3 * begin, out + 3 * begin, rows, matrix + 9 * cloud, translation ? translation + 3 * cloud : zero);
      });
    });
  });

  m.def("transform_normals", [](Rows normals, Offsets offsets, Array<> matrices, Array<> result, int threads) {
    const Batch batch(offsets, normals.shape(0));
    dispatch_dtype(normals, [&](auto type, const auto& routines) {
      using T = decltype(type);
      T *in = get_data<T>(normals, 3 * batch.rows), *out = get_output_data<T>(result, 3 * batch.rows);
      const T* matrix = get_data<T>(matrices, 9 * batch.clouds);
      batch.for_each_chunk(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        routines.transform_normals(in + 3 * begin, out + 3 * begin, rows, matrix + 9 * cloud);
      });
    });
  });

  m.def("get_squared_distances", [](Rows xyz, Offsets offsets, Array<> centres, Array<> result, int threads) {
    const Batch batch(offsets, xyz.shape(0));
    float* out = get_output_data<float>(result, batch.rows);
    dispatch_dtype(xyz, [&](auto type, const auto& routines) {
      using T = decltype(type);
      const T *in = get_data<T>(xyz, 3 * batch.rows), *centre = get_data<T>(centres, 3 * batch.clouds);
      batch.for_each_chunk(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        routines.get_squared_distances(in + 3 * begin, out + begin, rows, centre + 3 * cloud);
      });
    });
  });

  // `normals` and `normals_result` may be empty.
  m.def("displace", [](Rows xyz, Array<> normals, Offsets offsets, Rows noise, Offsets node_offsets, Array<> shapes,
                       Array<> origins, double spacing, Array<> magnitudes, Array<> result, Array<> normals_result, int threads) {
    const Batch batch(offsets, xyz.shape(0)), nodes(node_offsets, noise.shape(0));
    const int64_t* shape = get_data<int64_t>(shapes, 3 * batch.clouds);
    validate_lattices(shape, batch.clouds, nodes);
    const float *node = get_data<float>(noise, 3 * nodes.rows), *magnitude = get_data<float>(magnitudes, batch.clouds);
    const float* normal = normals.size() ? get_data<float>(normals, 3 * batch.rows) : nullptr;
    float* normal_out = normal ? get_output_data<float>(normals_result, 3 * batch.rows) : nullptr;
    dispatch_dtype(xyz, [&](auto type, const auto& routines) {
      using T = decltype(type);
      T *in = get_data<T>(xyz, 3 * batch.rows), *out = get_output_data<T>(result, 3 * batch.rows);
      const T* origin = get_data<T>(origins, 3 * batch.clouds);
      batch.for_each_cloud(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        if (magnitude[cloud] == 0) {
          std::copy_n(in + 3 * begin, 3 * rows, out + 3 * begin);
          if (normal) std::copy_n(normal + 3 * begin, 3 * rows, normal_out + 3 * begin);
          return;
        }
        const Lattice<T> lattice{node + 3 * nodes.offsets[cloud], shape + 3 * cloud, origin + 3 * cloud, T(spacing), magnitude[cloud]};
        routines.displace(in + 3 * begin, out + 3 * begin, normal ? normal + 3 * begin : nullptr,
                          normal ? normal_out + 3 * begin : nullptr, rows, lattice);
      });
    });
  });
}

void bind_grid(nb::module_& m) {
  m.def("get_cell_keys", [](Rows xyz, Offsets offsets, double size, Array<> first_cells, int y_bits, int z_bits,
                            Array<> keys, int threads) {
    const Batch batch(offsets, xyz.shape(0));
    const double* first_cell = get_data<double>(first_cells, 3 * batch.clouds);
    int64_t* out = get_output_data<int64_t>(keys, batch.rows);
    dispatch_dtype(xyz, [&](auto type, const auto& routines) {
      const auto* in = get_data<decltype(type)>(xyz, 3 * batch.rows);
      batch.for_each_chunk(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        const double* first = first_cell + 3 * cloud;
        routines.get_cell_keys(in + 3 * begin, out + begin, rows, {size, {first[0], first[1], first[2]}, y_bits, z_bits});
      });
    });
  });

  m.def("unpack_cell_keys", [](Indices keys, int y_bits, int z_bits, Array<> cells, int) {
    const int64_t rows = keys.size(), *in = keys.data();
    const int64_t y_mask = (int64_t(1) << y_bits) - 1, z_mask = (int64_t(1) << z_bits) - 1;
    int64_t* out = get_output_data<int64_t>(cells, 3 * rows);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t key = in[i];
      out[3 * i] = key >> (y_bits + z_bits), out[3 * i + 1] = key >> z_bits & y_mask, out[3 * i + 2] = key & z_mask;
    }
  });

  // `representatives` may be empty.
  m.def("choose_per_key", [](Indices keys, Offsets offsets, bool is_random, uint64_t seed, Array<> mask,
                             Array<> representatives, int threads) {
    const Batch batch(offsets, keys.size());
    uint8_t* is_chosen = get_mask_data(mask, batch.rows);
    int64_t* representative = representatives.size() ? get_data<int64_t>(representatives, batch.rows) : nullptr;
    batch.for_each_cloud(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
      CellTable table(keys.data() + begin, rows, is_random, hash64(seed, cloud));
      table.insert_all(is_chosen + begin);
      if (representative)
        for (int64_t i = 0; i < rows; ++i) representative[begin + i] = begin + (is_chosen[begin + i] ? i : table.get_representative(i));
    });
  });
}

void bind_selection(nb::module_& m) {
  m.def("mask_in_box", [](Rows xyz, Offsets offsets, Array<> lows, Array<> highs, Array<> mask, int threads) {
    const Batch batch(offsets, xyz.shape(0));
    uint8_t* out = get_mask_data(mask, batch.rows);
    dispatch_dtype(xyz, [&](auto type, const auto& routines) {
      using T = decltype(type);
      const T* in = get_data<T>(xyz, 3 * batch.rows);
      const T *low = get_data<T>(lows, 3 * batch.clouds), *high = get_data<T>(highs, 3 * batch.clouds);
      batch.for_each_chunk(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
        routines.mask_in_box(in + 3 * begin, out + begin, rows, low + 3 * cloud, high + 3 * cloud);
      });
    });
  });

  m.def("mask_lowest", [](Array<float> scores, Offsets offsets, Array<> counts, Array<> mask, int threads) {
    const Batch batch(offsets, scores.size());
    const int64_t* count = get_data<int64_t>(counts, batch.clouds);
    uint8_t* out = get_mask_data(mask, batch.rows);
    batch.for_each_cloud(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
      mask_lowest(scores.data() + begin, out + begin, rows, count[cloud]);
    });
  });

  m.def("mask_random", [](Offsets offsets, Array<> counts, uint64_t seed, Array<> mask, int threads) {
    const Batch batch(offsets, mask.size());
    const int64_t* count = get_data<int64_t>(counts, batch.clouds);
    uint8_t* out = get_mask_data(mask, batch.rows);
    batch.for_each_cloud(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
      mask_random(out + begin, rows, std::clamp<int64_t>(count[cloud], 0, rows), hash64(seed, cloud));
    });
  });

  m.def("select_masked", [](Array<> mask, Offsets offsets, Array<> index, Array<> new_offsets, int) {
    const Batch batch(offsets, mask.size());
    const uint8_t* in = get_mask_data(mask, batch.rows);
    int64_t *out = get_output_data<int64_t>(index, batch.rows), *ends = get_data<int64_t>(new_offsets, batch.clouds + 1);
    ends[0] = 0;
    batch.for_each_cloud(1, [&](int64_t cloud, int64_t begin, int64_t rows) {
      ends[cloud + 1] = ends[cloud] + list_masked(in, out + ends[cloud], begin, begin + rows);
    });
  });

  m.def("shuffle_rows", [](Offsets offsets, uint64_t seed, Indices index, int threads) {
    Batch(offsets, index.size()).for_each_cloud(threads, [&](int64_t cloud, int64_t begin, int64_t rows) {
      shuffle_rows(index.data() + begin, rows, begin, hash64(seed, cloud));
    });
  });

  m.def("expand_ranges", [](Indices starts, Offsets offsets, Indices index, int threads) {
    const Batch batch(offsets, index.size());
    if (int64_t(starts.size()) != batch.clouds) throw std::invalid_argument("starts and counts differ in length");
    batch.for_each_cloud(threads, [&](int64_t range, int64_t begin, int64_t rows) {
      std::iota(index.data() + begin, index.data() + begin + rows, starts.data()[range]);
    });
  });

  m.def("gather_rows", [](Array<> values, Indices index, Array<> result, int threads) {
    const int64_t count = index.size(), row_bytes = count ? result.nbytes() / count : 0;
    if (!values.ndim() || (count && int64_t(values.nbytes()) != row_bytes * int64_t(values.shape(0))))
      throw std::invalid_argument("values and result must have rows of the same size");
    advise_huge_pages(result);
    auto gather = gather_rows<0>;
    if (row_bytes == 1) gather = gather_rows<1>;
    if (row_bytes == 2) gather = gather_rows<2>;
    if (row_bytes == 3) gather = gather_rows<3>;
    if (row_bytes == 4) gather = gather_rows<4>;
    if (row_bytes == 8) gather = gather_rows<8>;
    if (row_bytes == 12) gather = gather_rows<12>;
    if (row_bytes == 16) gather = gather_rows<16>;
    if (row_bytes == 24) gather = gather_rows<24>;
    std::atomic<bool> is_valid{true};
    run_ranges(threads, count, divide_up(count, Batch::kChunkRows), [&](int64_t, int64_t begin, int64_t end) {
      char* out = static_cast<char*>(result.data()) + begin * row_bytes;
      if (!gather(static_cast<char*>(values.data()), index.data() + begin, out, end - begin, values.shape(0), row_bytes))
        is_valid = false;
    });
    if (!is_valid) throw std::out_of_range("index must be from 0 to len(values) - 1");
  });

  // target[:, target_start : target_start + width] = source[:, source_start : source_start + width]
  m.def("copy_columns", [](Rows source, size_t source_start, Rows target, size_t target_start,
                           size_t width, int threads) {
    if (source.dtype() != target.dtype() || source.shape(0) != target.shape(0) || source_start + width > source.shape(1) ||
        target_start + width > target.shape(1))
      throw std::invalid_argument("the columns' dtype, row count or range does not match");
    const int64_t size = source.itemsize(), rows = source.shape(0), run_bytes = width * size;
    const int64_t in_stride = source.shape(1) * size, out_stride = target.shape(1) * size;
    const char* in = static_cast<char*>(source.data()) + source_start * size;
    char* out = static_cast<char*>(target.data()) + target_start * size;
    const auto copy = run_bytes == 4 ? copy_strided<4> : run_bytes == 12 ? copy_strided<12> : run_bytes == 24 ? copy_strided<24> : copy_strided<0>;
    run_ranges(threads, rows, divide_up(rows, Batch::kChunkRows), [&](int64_t, int64_t begin, int64_t end) {
      copy(in + begin * in_stride, in_stride, out + begin * out_stride, out_stride, end - begin, run_bytes);
    });
  });
}

}  // namespace
}  // namespace pcaug::packed

void pcaug::bind_packed(nb::module_& m) {
  for (auto bind : {packed::bind_values, packed::bind_geometry, packed::bind_grid, packed::bind_selection}) bind(m);
}
