def reward(sample):
    return {"odd": sum(token % 2 for token in sample.response_tokens)}
