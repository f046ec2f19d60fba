"""Images, video and audio: fetching, decoding and the model's processor."""
