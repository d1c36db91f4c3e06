{"MacroTile": [128, 64]}
