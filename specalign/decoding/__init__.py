"""The draft-and-verify loop, with its trees and sampling."""
