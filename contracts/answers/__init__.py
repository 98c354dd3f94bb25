"""What a person's answer must be, judged from the record alone, with none of the flow's code."""
