"""Pure: from the ranks' reports to one verdict, and its words."""
