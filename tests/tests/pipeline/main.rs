//! The main job: capture, publishing and sinking.
