// Decodes mutations of the plan on standard input, and checks what the launcher relies on in each that is accepted.
// Built with the sanitizers, it also shows that the decoder stays within the bytes that it is given.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <iterator>
#include <random>
#include <string>

#include "plan.h"

namespace {

std::mt19937_64 random_word(0);

void Mutate(std::vector<char>& bytes) {
  constexpr uint64_t kBoundaryValues[] = {0,    1,          2,          5,          6,          64,
                                          4096, 1ull << 31, 1ull << 32, 1ull << 61, 1ull << 63, ~0ull};
  const size_t at = random_word() % bytes.size(), length = std::min<size_t>(random_word() % 64, bytes.size() - at - 1);
  const uint64_t word = kBoundaryValues[random_word() % std::size(kBoundaryValues)] - random_word() % 2;
  const std::vector<char> run(bytes.begin() + at, bytes.begin() + at + length);
  switch (random_word() % 8) {
    case 0:
      bytes.erase(bytes.begin() + at, bytes.begin() + at + length);
      break;
    case 1:
      bytes.insert(bytes.begin() + at, run.begin(), run.end());
      break;
    case 2:
    case 3:
      bytes[at] ^= 1 << random_word() % 8;
      break;
    default:
      std::memcpy(&bytes[at], &word, std::min(sizeof word, bytes.size() - at));
  }
}

void Use(const jaxattn::Plan& plan) {
  for (const auto& step : plan.steps) {
    if (const auto* zero = std::get_if<jaxattn::Zero>(&step)) {
      static_cast<void>(plan.buffer_bytes.at(zero->buffer));
      continue;
    }
    const auto& launch = std::get<jaxattn::Launch>(step);
    const std::string read = std::string(launch.digest).append(launch.name).append(launch.image);
    std::vector<char> params(launch.params.begin(), launch.params.end());
    for (const auto& slot : launch.pointers) std::memcpy(&params[slot.offset], &plan.buffer_bytes.at(slot.buffer), 8);
    for (const auto& slot : launch.tensor_maps) {
      std::memset(&params[slot.offset], plan.buffer_bytes.at(slot.buffer), jaxattn::kTensorMapBytes);
    }
  }
}

}  // namespace

int main(int, char** arguments) {
  const std::vector<char> intact{std::istreambuf_iterator<char>(std::cin), {}};
  int accepted = 0, refused = 0;
  for (int round = std::atoi(arguments[1]); round > 0; --round) {
    std::vector<char> bytes = intact;
    for (int changes = 1 + random_word() % 3; changes > 0; --changes) Mutate(bytes);
    bytes.shrink_to_fit();
    try {
      Use(jaxattn::DecodePlan({bytes.data(), bytes.size()}));
      ++accepted;
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  std::cout << accepted << " " << refused << "\n";
}
