echo plot again >> ran
