// Reads a kernel's device image.
#pragma once
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>

inline std::string read_image(const std::string& folder, const char* kernel, const char* suffix) {
  const std::string path = folder + "/" + kernel + suffix;
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read the kernel image " + path + ". Reinstall xpu_ops.");
  return {std::istreambuf_iterator<char>(file), {}};
}
