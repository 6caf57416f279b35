// Runs an exported model with ONNX Runtime alone: segment fcn8s.onnx image.ppm mask.pgm
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: segment MODEL.onnx IMAGE.ppm MASK.pgm");
  if (std::filesystem::exists(argv[3])) throw std::runtime_error("the mask's file exists");
  Ort::Env env;
  Ort::Session session(env, std::filesystem::path(argv[1]).c_str(), Ort::SessionOptions());
  Ort::AllocatorWithDefaultOptions allocator;
  auto spec = session.GetModelMetadata().LookupCustomMetadataMapAllocated("fcnkit", allocator);
  for (const char* needed : {"\"max_side\": null", "\"fixed_size\": null", "\"raw\": false"})
    if (!spec || std::string(spec.get()).find(needed) == std::string::npos)
      throw std::runtime_error(std::string("this example needs a spec with ") + needed);

  std::ifstream in(argv[2], std::ios::binary);
  std::string magic;
  int64_t width = 0, height = 0, white = 0;
  in >> magic >> width >> height >> white;
  if (magic != "P6" || white != 255 || std::min(width, height) < 1 || std::max(width, height) > 8192)
    throw std::runtime_error("the image must be a binary 8-bit PPM with no comments");
  std::vector<char> rgb(height * width * 3);
  if (!in.ignore().read(rgb.data(), rgb.size())) throw std::runtime_error("the image is cut short");

  // Pad the bottom and right to a multiple of 32, with the mean colour.
  const std::string text(spec.get());
  double mean[3];
  if (std::sscanf(text.c_str() + text.find("\"mean\": ["), "\"mean\": [%lf, %lf, %lf", mean, mean + 1, mean + 2) != 3)
    throw std::runtime_error("the spec has no mean");
  if (text.find("\"channels\": \"bgr\"") != std::string::npos) std::swap(mean[0], mean[2]);
  const int64_t shape[] = {1, (height + 31) / 32 * 32, (width + 31) / 32 * 32, 3};
  auto image = Ort::Value::CreateTensor<uint8_t>(allocator, shape, 4);
  uint8_t* padded = image.GetTensorMutableData<uint8_t>();
  for (int64_t y = 0; y < shape[1]; ++y)
    for (int64_t x = 0; x < shape[2]; ++x)
      for (int c = 0; c < 3; ++c)
        *padded++ = y < height && x < width ? rgb[(y * width + x) * 3 + c]
                                            : std::clamp(std::lrint(255 * mean[c]), 0L, 255L);

  const char *input = "image", *output = "mask";
  auto outputs = session.Run(Ort::RunOptions(), &input, &image, 1, &output, 1);
  const auto* mask = reinterpret_cast<const char*>(outputs[0].GetTensorData<uint8_t>());

  std::ofstream out(argv[3], std::ios::binary);
  out << "P5\n" << width << ' ' << height << "\n255\n";
  for (int64_t y = 0; y < height; ++y) out.write(mask + y * shape[2], width);
  if (!out.flush()) throw std::runtime_error("cannot write the mask");
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
