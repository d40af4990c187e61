// The bit sets by which a tile finds its spheres: see pulsar.h.
#pragma once

#include "pulsar/geometry.h"

namespace kp::pulsar {

template <int kWidth, int kHeight>
struct Tiles {
  int columns, rows;
  int64_t words;  // in one bit set
  uint64_t* bits;

  template <class T>
  Tiles(const Scene<T>& scene, Workspace& workspace)
      : columns(ceil_div(scene.width, kWidth)),
        rows(ceil_div(scene.height, kHeight)),
        words(ceil_div(scene.spheres, 64)),
        bits(workspace.take<uint64_t>(scene.batch * strips() * words)) {}

  // A strip is a column or a row of tiles; the columns are numbered first.
  KP_INLINE int strips() const { return columns + rows; }
  KP_INLINE uint64_t* strip(int64_t image, int number) const {
    return bits + (image * strips() + number) * words;
  }

  // The strips that a box meets: x holds a range of columns, and y one of rows.
  KP_INLINE Box strips_of(const Box& box) const {
    const Box tiles = box.tiles(kWidth, kHeight);
    return {tiles.x0, columns + tiles.y0, tiles.x1, columns + tiles.y1};
  }

  struct Tile {
    int64_t image;
    Box box;  // may reach past the image
    const uint64_t *column, *row;
  };

  KP_INLINE int64_t count(int64_t batch) const { return batch * rows * columns; }

  KP_INLINE Tile operator[](int64_t number) const {
    const int64_t image = number / (rows * columns);
    const int within = number - image * (rows * columns), row = within / columns, column = within % columns;
    return {image, Box::of_tile(column, row, kWidth, kHeight), strip(image, column),
            strip(image, columns + row)};
  }
};

}  // namespace kp::pulsar
