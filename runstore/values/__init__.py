"""Objects to bytes and back: numbers, configs, tensors, state trees and media."""
