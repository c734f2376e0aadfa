// Runs an exported model with one float32 input and a float32 first output.
// Usage: run_onnx MODEL.onnx SIZE... < input.raw > output.raw
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("Usage: run_onnx MODEL.onnx SIZE... < input.raw > output.raw");
  std::vector<int64_t> shape;
  for (int i = 2; i < argc; ++i) shape.push_back(std::stoll(argv[i]));

  Ort::Env env;
  Ort::Session session(env, argv[1], Ort::SessionOptions());
  Ort::AllocatorWithDefaultOptions allocator;
  auto input = Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size());
  auto bytes = [](const Ort::Value& x) { return x.GetTensorTypeAndShapeInfo().GetElementCount() * sizeof(float); };
  if (!std::cin.read(input.GetTensorMutableData<char>(), bytes(input))) throw std::runtime_error("Too little input");

  auto input_name = session.GetInputNameAllocated(0, allocator);
  auto output_name = session.GetOutputNameAllocated(0, allocator);
  const char *inputs[] = {input_name.get()}, *outputs[] = {output_name.get()};
  auto results = session.Run(Ort::RunOptions(), inputs, &input, 1, outputs, 1);
  std::cout.write(results[0].GetTensorData<char>(), bytes(results[0]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
