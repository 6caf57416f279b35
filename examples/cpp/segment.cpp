// Runs a file from `fcnkit export --input-size` with ONNX Runtime alone. It prints each class's
// share of the frame, and can write the mask: segment fcn8s.1080x1920.onnx frame.ppm [mask.pgm]
#include <onnxruntime_cxx_api.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <string>
#include <vector>

namespace fs = std::filesystem;

// The list beside the model has a line for each class id: red, green, blue, name.
std::vector<std::string> read_class_names(fs::path model) {
  std::ifstream in(model.replace_extension(".classes.txt"));
  std::vector<std::string> names;
  std::string name;
  for (int red, green, blue; in >> red >> green >> blue && std::getline(in.ignore(), name);)
    names.push_back(name);
  if (names.empty()) throw std::runtime_error("cannot read the classes in " + model.string());
  return names;
}

// A camera would fill the same buffer: RGB bytes, row after row.
void read_frame(const fs::path& path, uint8_t* rgb, int64_t height, int64_t width) {
  std::ifstream in(path, std::ios::binary);
  std::string magic;
  int64_t columns = 0, rows = 0, white = 0;
  in >> magic >> columns >> rows >> white;
  if (magic != "P6" || white != 255 || rows != height || columns != width)
    throw std::runtime_error("the frame must be a binary 8-bit PPM with no comments, " +
                             std::to_string(height) + " high and " + std::to_string(width) + " wide");
  if (!in.ignore().read(reinterpret_cast<char*>(rgb), height * width * 3))
    throw std::runtime_error("the frame is cut short");
}

void write_mask(const fs::path& path, const uint8_t* mask, int64_t height, int64_t width) {
  if (fs::exists(path)) throw std::runtime_error(path.string() + " exists; give another name");
  std::ofstream out(path, std::ios::binary);
  out << "P5\n" << width << ' ' << height << "\n255\n";
  if (!out.write(reinterpret_cast<const char*>(mask), height * width).flush())
    throw std::runtime_error("cannot write " + path.string());
}

int main(int argc, char** argv) try {
  if (argc < 3 || argc > 4) throw std::runtime_error("usage: segment MODEL.onnx FRAME.ppm [MASK.pgm]");
  const fs::path model(argv[1]);
  Ort::Env env;
  Ort::Session session(env, model.c_str(), Ort::SessionOptions());
  Ort::AllocatorWithDefaultOptions allocator;
  if (!session.GetModelMetadata().LookupCustomMetadataMapAllocated("fcnkit.camera", allocator))
    throw std::runtime_error("export the model with --input-size HEIGHTxWIDTH");
  const auto names = read_class_names(model);
  const auto shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  const int64_t height = shape[1], width = shape[2];

  auto frame = Ort::Value::CreateTensor<uint8_t>(allocator, shape.data(), shape.size());
  read_frame(argv[2], frame.GetTensorMutableData<uint8_t>(), height, width);
  const char *input = "image", *output = "mask";
  const auto outputs = session.Run(Ort::RunOptions(), &input, &frame, 1, &output, 1);
  const uint8_t* mask = outputs[0].GetTensorData<uint8_t>();
  if (argc == 4) write_mask(argv[3], mask, height, width);

  std::array<int64_t, 256> counts{};
  for (int64_t pixel = 0; pixel < height * width; ++pixel) ++counts[mask[pixel]];
  std::cout << std::fixed << std::setprecision(2);
  for (size_t id = 0; id < counts.size(); ++id)
    if (counts[id]) std::cout << names.at(id) << ": " << 100.0 * counts[id] / (height * width) << "%\n";
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
