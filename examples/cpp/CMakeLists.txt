# cmake -B build -DCMAKE_PREFIX_PATH=<ONNX Runtime's folder> && cmake --build build
cmake_minimum_required(VERSION 3.16)
project(segment CXX)

find_path(ORT_INCLUDE onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(ORT_LIBRARY onnxruntime)
if(NOT ORT_INCLUDE OR NOT ORT_LIBRARY)
  message(FATAL_ERROR "Set CMAKE_PREFIX_PATH to the folder with ONNX Runtime's include/ and lib/")
endif()

add_executable(segment segment.cpp)
target_compile_features(segment PRIVATE cxx_std_17)
target_include_directories(segment PRIVATE ${ORT_INCLUDE})
target_link_libraries(segment PRIVATE ${ORT_LIBRARY})
# conda-forge's build needs the newer C++ library that lies beside it.
get_filename_component(ORT_FOLDER ${ORT_LIBRARY} DIRECTORY)
target_link_directories(segment PRIVATE ${ORT_FOLDER})
