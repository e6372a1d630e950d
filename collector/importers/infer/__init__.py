"""Works out what a trace leaves unsaid: nesting, steps, marks and its rank."""
