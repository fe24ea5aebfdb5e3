"""Triton's Whisper interface: over gRPC from `whisperjet serve`, or as a model inside Triton Inference Server."""
