{"MacroTile": [64, 64]}
