// Planes of 16-bit pixels as TMA moves them: in panels, which have a line for each channel.
//
// A panel stays within one image, so here the pixels are numbered as if each plane were a whole
// number of panels. Past a plane's end and past the last image, TMA loads zeros and stores nothing.
#pragma once

#include "index.cuh"

constexpr int PANEL_PIXELS = 64;

struct PlanePanels {
  Divisor padded_pixels;  // of a plane

  struct Panel {
    int pixel, image;
  };

  __device__ Panel at(Index number) const {
    const int pixel = padded_pixels.peel(number);
    return {pixel, int(number)};
  }
};
