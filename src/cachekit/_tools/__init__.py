"""The commands that run or observe a user's program: run, suggest, warm, bench and watch."""
