project = "scale"
