def check_for_recipe(own):
    return []
