def compute_reward(completion, row):
    return sum(map(str.isalpha, completion))
